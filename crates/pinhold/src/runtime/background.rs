//! The library's own threads, and waking them from places that may not lock or allocate.

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{io, mem, ptr};

use super::fork::PerProcess;
use super::launch::Launch;
use crate::sys::{futex, sanitizer};

pub(crate) const MONITOR: &CStr = c"pinhold-monitor";
pub(crate) const REAPER: &CStr = c"pinhold-reaper";
pub(crate) const TIMER: &CStr = c"pinhold-timer";
/// The threads that nobody joins. Other copies of pinhold, of any release, know them by these names.
pub(super) const NAMES: [&CStr; 3] = [MONITOR, REAPER, TIMER];

pub(super) fn set_name(name: &CStr) {
    // SAFETY: the name is a C string.
    unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
}

/// Runs `work`, which may run the program's code, on the thread called `name`. A thread that this
/// code starts inherits the name, and must not be taken for ours.
pub(crate) fn as_the_program(name: &CStr, work: impl FnOnce()) {
    set_name(c"pinhold-calling");
    work();
    set_name(name);
}

/// Keeps `dlclose` from unmapping the library that this code is in. The first call waits for the
/// loader, so its caller holds nothing that a library's constructor could want.
pub(crate) fn stay_loaded() {
    // SAFETY: zeroes are a `Dl_info`, and with `RTLD_NOLOAD` no code runs. An error is not the
    // program's to see.
    static DONE: PerProcess<()> = PerProcess::with(|| unsafe {
        let [mut own, mut program]: [libc::Dl_info; 2] = mem::zeroed();
        let headers = ptr::without_provenance(libc::getauxval(libc::AT_PHDR) as usize);
        libc::dladdr(headers, &mut program);
        // The program itself stays anyway. `dlopen` would search for a library of its name, which
        // a fork by another thread must not interrupt.
        if libc::dladdr(stay_loaded as *const c_void, &mut own) != 0
            && own.dli_fbase != program.dli_fbase
        {
            libc::dlopen(own.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            libc::dlerror();
        }
    });
    DONE.get_or_inherit();
}

/// Starts a thread on which none of the program's signal handlers run, and which has the settings
/// of the [`Launch`]. A panic in it aborts.
///
/// The standard library's threads begin by taking the loader's lock. A library's constructor holds
/// that lock, so it would deadlock if it waited for such a thread.
///
/// # Safety
///
/// What `work` borrows lives until the thread has ended.
unsafe fn start<F: FnOnce() + Send>(name: &'static CStr, work: F) -> io::Result<libc::pthread_t> {
    extern "C" fn run<F: FnOnce()>(job: *mut c_void) -> *mut c_void {
        sanitizer::begin_ignoring();
        // SAFETY: it is the box from below, which this thread now owns.
        let (name, launch, work) = *unsafe { Box::from_raw(job.cast::<(&CStr, Launch, F)>()) };
        launch.settle_in();
        set_name(name);
        work();
        sanitizer::end_ignoring();
        ptr::null_mut()
    }
    let launch = Launch::get();
    let job = Box::into_raw(Box::new((name, launch, work)));
    // SAFETY: zeroes are a thread. Without a thread, the box is still ours.
    unsafe {
        let mut thread = mem::zeroed();
        let create = |them: &_| libc::pthread_create(&mut thread, them, run::<F>, job.cast());
        let status = without_signals(|| launch.with_attributes(create));
        if status != 0 {
            drop(Box::from_raw(job));
            return Err(io::Error::from_raw_os_error(status));
        }
        Ok(thread)
    }
}

/// Runs `create` with all signals blocked, so that the threads which it starts inherit that mask.
fn without_signals<T>(create: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a signal set, and the caller's mask is put back.
    unsafe {
        let (mut all, mut old) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let outcome = create();
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, ptr::null_mut());
        outcome
    }
}

/// A thread that is joined when this is dropped.
pub(crate) struct Joinable(libc::pthread_t);

impl Joinable {
    /// # Safety
    ///
    /// What `work` borrows lives until the result has been dropped, or for ever.
    pub(crate) unsafe fn start(
        name: &'static CStr,
        work: impl FnOnce() + Send,
    ) -> io::Result<Self> {
        // SAFETY: the thread has ended once the result has been dropped.
        unsafe { start(name, work) }.map(Self)
    }
}

impl Drop for Joinable {
    fn drop(&mut self) {
        // SAFETY: this file has started the thread, and nothing else joins it.
        unsafe { libc::pthread_join(self.0, ptr::null_mut()) };
    }
}

/// Runs `work` here and `help` on `count` other threads, or on as many as can be started, and
/// waits for them all. They do this thread's work, so they keep its CPUs and its policies.
pub(crate) fn with_helpers<T>(
    name: &CStr,
    count: usize,
    help: &(dyn Fn() + Sync),
    work: impl FnOnce() -> T,
) -> T {
    type Job<'a> = (&'a CStr, &'a (dyn Fn() + Sync));
    extern "C" fn run(job: *mut c_void) -> *mut c_void {
        sanitizer::begin_ignoring();
        // SAFETY: it is the job from below, which outlives this thread.
        let (name, help) = unsafe { *job.cast::<Job<'_>>() };
        set_name(name);
        help();
        sanitizer::end_ignoring();
        ptr::null_mut()
    }
    let job: Job<'_> = (name, help);
    // SAFETY: zeroes are a thread. Each is joined before `job` ends, also if `work` panics.
    let start = |_| unsafe {
        let (mut thread, job) = (mem::zeroed(), (&raw const job).cast_mut().cast());
        let status = without_signals(|| libc::pthread_create(&mut thread, ptr::null(), run, job));
        (status == 0).then(|| Joinable(thread))
    };
    let _helpers: Vec<_> = (0..count).map_while(start).collect();
    work()
}

/// Starts a thread that is never joined. [`stay_loaded`] must have been called.
pub(crate) fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: `work` borrows nothing, and the thread is new.
    unsafe { libc::pthread_detach(start(name, work)?) };
    Ok(())
}

/// Runs `work` on another thread, and waits for it.
pub(crate) fn on_another_thread<T: Send>(
    name: &'static CStr,
    work: impl FnOnce() -> T + Send,
) -> io::Result<T> {
    let mut result = None;
    // SAFETY: the thread is joined at once.
    drop(unsafe { Joinable::start(name, || result = Some(work())) }?);
    Ok(result.expect("the thread has ended"))
}

const QUIET: u32 = 0;
const RUNG: u32 = 1;
const ASLEEP: u32 = 2;

/// Wakes one thread. Ringing makes a system call only if that thread is asleep.
///
/// Release and Acquire: what was done before a ring is seen after the wait that it ends.
pub(crate) struct Doorbell(AtomicU32);

impl Doorbell {
    pub(crate) const fn new() -> Self {
        Self(AtomicU32::new(QUIET))
    }

    pub(crate) fn ring(&self) {
        if self.0.swap(RUNG, Release) == ASLEEP {
            futex::Scope::Threads.wake(self.0.as_ptr(), 1);
        }
    }

    /// Returns true once the bell has rung since the last such wait, or false after `timeout`.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        // Relaxed: every write is an exchange, so the last one below acquires all earlier rings.
        while self.0.swap(ASLEEP, Relaxed) != RUNG {
            if !futex::Scope::Threads.wait(self.0.as_ptr(), ASLEEP, timeout) {
                return false;
            }
        }
        self.0.swap(QUIET, Acquire);
        true
    }
}
