//! How the process was launched. The library's threads follow that, and not the thread that happens
//! to start them, which may be a real-time poller with a CPU of its own.

use std::sync::OnceLock;
use std::{array, mem};

use crate::sys::numa;

/// Room for the most CPUs that Linux can be built for.
type Cpus = [u64; 8192 / 64];

/// The main thread's settings when the library was loaded. They are what `taskset` or `nice` gave.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    cpus: Cpus,
    nice: libc::c_int,
}

static AT_LOAD: OnceLock<Launch> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // Only this function sets the cell, so it never waits.
        let _ = AT_LOAD.set(Launch::of_main_thread());
    }
    on_load
};

/// The CPUs of a thread, where 0 is the calling one. The set is empty if the kernel refuses.
fn cpus_of(thread: libc::pid_t) -> Cpus {
    let mut cpus = [0; _];
    // SAFETY: the set is as large as the call is told.
    unsafe { libc::sched_getaffinity(thread, size_of::<Cpus>(), cpus.as_mut_ptr().cast()) };
    cpus
}

fn nice_of(thread: libc::pid_t) -> libc::c_int {
    // SAFETY: the call takes only numbers.
    unsafe { libc::getpriority(libc::PRIO_PROCESS, thread as libc::id_t) }
}

// A sandbox may kill a process for a call that sets something, so each is made only if it is needed.
impl Launch {
    fn of_main_thread() -> Self {
        let main = std::process::id() as libc::pid_t;
        Self { cpus: cpus_of(main), nice: nice_of(main) }
    }

    pub(super) fn get() -> Self {
        // Another constructor may run before ours.
        AT_LOAD.get().copied().unwrap_or_else(Self::of_main_thread)
    }

    /// Calls `create` with attributes for a new thread, and while it fails, with plainer ones.
    pub(super) fn with_attributes(
        &self,
        mut create: impl FnMut(&libc::pthread_attr_t) -> libc::c_int,
    ) -> libc::c_int {
        // SAFETY: the call takes only a number.
        let policy = unsafe { libc::sched_getscheduler(0) } & !libc::SCHED_RESET_ON_FORK;
        let starters = cpus_of(0);
        let (all, must_reset) = ([u64::MAX; _], policy > libc::SCHED_OTHER);
        // A thread that wakes behind a real-time one waits tens of milliseconds to be moved.
        let others: Cpus = array::from_fn(|word| self.cpus[word] & !starters[word]);
        let cpus = match policy {
            libc::SCHED_FIFO | libc::SCHED_RR if others == [0; _] => &all,
            libc::SCHED_FIFO | libc::SCHED_RR => &others,
            _ => &self.cpus,
        };
        let cpus = Some(cpus).filter(|&it| *it != starters);
        let mut status = 0;
        // A cpuset may have taken the first CPUs away, and a user may not be allowed a policy.
        let tries =
            [(cpus, must_reset), (cpus, false), (cpus.and(Some(&all)), must_reset), (None, false)];
        for (cpus, reset_policy) in tries {
            // SAFETY: the attributes are initialised before use, and copy what they are given.
            unsafe {
                let mut attributes = mem::zeroed();
                libc::pthread_attr_init(&mut attributes);
                if let Some(cpus) = cpus {
                    let cpus = cpus.as_ptr().cast();
                    libc::pthread_attr_setaffinity_np(&mut attributes, size_of::<Cpus>(), cpus);
                }
                if reset_policy {
                    libc::pthread_attr_setinheritsched(
                        &mut attributes,
                        libc::PTHREAD_EXPLICIT_SCHED,
                    );
                    libc::pthread_attr_setschedpolicy(&mut attributes, libc::SCHED_OTHER);
                    libc::pthread_attr_setschedparam(&mut attributes, &mem::zeroed());
                }
                status = create(&attributes);
                libc::pthread_attr_destroy(&mut attributes);
            }
            if status == 0 || status == libc::EAGAIN {
                break;
            }
        }
        status
    }

    /// Resets the new thread's nice value and memory policy, for which there are no attributes.
    pub(super) fn settle_in(&self) {
        if nice_of(0) != self.nice {
            // SAFETY: the call takes only numbers.
            unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, self.nice) };
        }
        numa::reset_thread_policy();
    }
}
