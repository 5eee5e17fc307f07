//! Watching: the kernel reports the end of private anonymous memory to one thread per process.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, ptr};

use super::log::ENDINGS;
use super::ranges::ADDRESS_LIMIT;
use super::reports::Reports;
use super::uncached::Uncached;
use super::watched::WatchedMappings;
use crate::memory::mappings::{self, Step};
use crate::memory::remaps;
use crate::runtime::background;
use crate::runtime::callback::say;
use crate::runtime::fork::PerProcess;
use crate::sys::sync::lock;
use crate::sys::uffd::{self, Message, Userfaultfd};
use crate::sys::vma::Maps;

/// The probe of one call, which is made once however many ranges and regions are looked at.
#[derive(Default)]
pub(crate) struct Probe(Option<bool>);

impl Probe {
    /// Whether the monitor's log has every change from before the request.
    #[inline]
    pub(crate) fn is_clear(&mut self, monitor: &Monitor) -> bool {
        *self.0.get_or_insert_with(|| monitor.settle())
    }

    /// Whether the probe has been made, and was clear.
    #[inline]
    pub(crate) fn was_clear(&self) -> bool {
        self.0 == Some(true)
    }
}

pub(crate) struct Monitor {
    events: Userfaultfd,
    maps: Maps,
    watched: WatchedMappings,
    pub(crate) reports: Reports,
    /// The program has closed the userfaultfd. Relaxed: it only saves calls that would fail.
    lost: AtomicBool,
}

#[derive(Default)]
struct Startup {
    monitor: OnceLock<&'static Monitor>,
    /// Locked while a monitor is started. It is true once starting has failed for good.
    refused: Mutex<bool>,
}

static STARTUP: PerProcess<Startup> = PerProcess::new();
/// The monitor whose descriptors a forked child closes. Release and Acquire publish it.
static TO_CLOSE: AtomicPtr<Monitor> = AtomicPtr::new(ptr::null_mut());

/// A child must not keep the userfaultfd open: if the parent closed its own, its `munmap`s would hang.
extern "C" fn close_in_child() {
    // SAFETY: the inherited monitor is leaked, and the child never uses it.
    unsafe {
        if let Some(monitor) = TO_CLOSE.swap(ptr::null_mut(), Acquire).as_ref() {
            monitor.events.0.close();
            monitor.maps.0.close();
        }
    }
}

impl Monitor {
    /// This process's monitor, if it has been started.
    pub(crate) fn running() -> Option<&'static Self> {
        STARTUP.get().monitor.get().copied()
    }

    /// This process's monitor, which is started at first need and never stopped.
    pub(crate) fn get() -> Result<&'static Self, Uncached> {
        if let Some(monitor) = Self::running() {
            return Ok(monitor);
        }
        let startup = STARTUP.get();
        let mut refused = lock(&startup.refused);
        if !*refused && startup.monitor.get().is_none() {
            match Self::start() {
                Ok(monitor) => drop(startup.monitor.set(monitor)),
                Err(error) => {
                    say!(
                        Warn,
                        "memory that is not tracked will not be cached: userfaultfd: {error}"
                    );
                    let for_now = [libc::EMFILE, libc::ENFILE, libc::EAGAIN, libc::ENOMEM];
                    *refused = error.raw_os_error().is_none_or(|code| !for_now.contains(&code));
                }
            }
        }
        Self::running().ok_or(Uncached::NoUserfaultfd)
    }

    fn start() -> io::Result<&'static Self> {
        if !uffd::probe_is_exact() {
            return Err(io::Error::other("its reports can be relied on only from Linux 5.15"));
        }
        let (events, maps) = (Userfaultfd::open()?, Maps::open()?);
        let (watched, reports) = (WatchedMappings::default(), Reports::new());
        let new = Self { events, maps, watched, reports, lost: AtomicBool::new(false) };
        // The thread fills the cell, with no allocation, once it has left the code that allocates.
        let new = Arc::new((new, OnceLock::new()));
        let for_thread = new.clone();
        background::spawn(background::MONITOR, move || {
            let (monitor, started) = &*for_thread;
            // If the program could close its descriptor, the thread would wait on whatever got the
            // number next, and read its data, while every watched `munmap` hung.
            // SAFETY: `run` uses no other descriptor.
            let aside = unsafe { monitor.events.0.take_aside() };
            if started.get_or_init(|| aside).is_ok() {
                monitor.run();
            }
        })?;
        if let Err(error) = new.1.wait() {
            return Err(io::Error::other(format!("its thread needs close_range: {error}")));
        }
        // SAFETY: this count is never given back.
        let (monitor, _) = unsafe { &*Arc::into_raw(new) };
        TO_CLOSE.store(ptr::from_ref(monitor).cast_mut(), Release);
        // SAFETY: the handler only swaps an atomic and makes system calls, and may run twice.
        unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) };
        remaps::noted_late(|| _ = Self::running().map(Self::settle));
        Ok(monitor)
    }

    /// Every watched `munmap` waits for this loop, perhaps with the allocator's lock held. So it
    /// never allocates, frees, logs or locks.
    fn run(&self) -> ! {
        let mut messages = [Message::default(); 32];
        loop {
            self.events.wait();
            self.reports.note(|| {
                let read = self.events.read(&mut messages);
                read.iter().any(Message::is_remap).then(remaps::note);
                read.iter().flat_map(Message::ranges)
            });
            ENDINGS.ring();
        }
    }

    /// Whether the log now has every change that was made before this call. One system call.
    pub(crate) fn settle(&self) -> bool {
        !self.lost.load(Relaxed) && self.reports.settle(|| self.events.has_nothing_unreported())
    }

    /// Watches the whole mappings that `range` lies in, since `mremap` cannot grow one that is
    /// watched in part. The caller keeps `range` itself mapped meanwhile.
    ///
    /// Returns the position in the log from which events are for this memory.
    pub(crate) fn watch(&self, range: &Range<usize>, probe: &Probe) -> Result<u64, Uncached> {
        if self.lost.load(Relaxed) || !self.events.0.is_still_ours() {
            if !self.lost.swap(true, Relaxed) {
                say!(
                    Warn,
                    "memory that is not tracked will no longer be cached: the program has closed \
                     pinhold's userfaultfd. Close unknown descriptors before the first request."
                );
            }
            return Err(Uncached::NoUserfaultfd);
        }
        // A new entry needs no probe: an earlier change that is logged late only ends it early.
        // Waiting for the monitor's round prevents that for calls that have returned.
        if !probe.0.unwrap_or_else(|| self.reports.settle(|| true)) {
            return Err(Uncached::Unsettled);
        }
        let (log, head) = (&self.reports.log, self.reports.log.head());
        // The kernel is still asked, since it reports neither `mprotect` nor `shmat`.
        if let Some(watched) = self.watched.around(range, log, head)
            && self.private_mapping_of(range) == Some(watched)
        {
            return Ok(head);
        }
        if !mappings::allows(Step::Watch) {
            return Err(Uncached::WatchRefused);
        }
        // Another thread may change the rest of the mapping between the two steps.
        for _ in 0..3 {
            let whole = mappings::private_anonymous(&self.maps, range)
                .filter(|_| range.end <= ADDRESS_LIMIT);
            if self.events.watch(&whole.ok_or(Uncached::NotPrivate)?).is_ok() {
                let head = log.head();
                // The rest may have had holes by then. But `range` is watched now, and so is all
                // of the one mapping that it is found in afterwards.
                if let Some(mapping) = self.private_mapping_of(range) {
                    self.watched.remember(mapping, head);
                }
                return Ok(head);
            }
        }
        Err(Uncached::WatchRefused)
    }

    /// The private anonymous mapping that has all of `range`. Before Linux 6.11 it finds none.
    fn private_mapping_of(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let vma = self.maps.query(range.start).ok()?;
        (vma.private_anonymous && range.end <= vma.range.end).then_some(vma.range)
    }

    /// Has the next miss in `range` watch its mapping anew, after a change that was not reported.
    pub(crate) fn distrust(range: &Range<usize>) {
        if let Some(monitor) = Self::running() {
            monitor.watched.forget(range);
        }
    }
}
