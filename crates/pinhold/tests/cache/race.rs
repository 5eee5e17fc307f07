//! One thread unmaps, and another maps the same address and looks it up at once. The kernel frees
//! the address before it reports that, and only the probe covers the gap.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use pinhold::Registrar;
use pinhold_testkit::{alone, refuse_system_calls};

use crate::support::{PRIVATE, Pages, Rig, answer_ioctl, can_watch, page};

/// Runs the race until `enough` says so, given the rounds so far and how many were stale.
fn race<R: Registrar>(rig: &mut Rig<R>, enough: impl Fn(usize, usize) -> bool) -> usize {
    // One page in the middle of a mapping, so that no other `mmap` is likely to fit in its hole.
    let mut memory = Pages::untracked(3);
    let (start, len) = (memory.start.expose_provenance() + page(), page());
    let address = move || ptr::with_exposed_provenance_mut::<libc::c_void>(start);
    rig.assert_current(&mut memory[len..2 * len], "mmap");
    let (asked, over, mut stale) = (AtomicUsize::new(0), AtomicBool::new(false), 0);
    thread::scope(|scope| {
        let unmapper = scope.spawn(|| {
            for round in 1.. {
                while asked.load(SeqCst) < round {
                    if over.load(SeqCst) {
                        return;
                    }
                    thread::park_timeout(Duration::from_millis(100));
                }
                // SAFETY: the other thread has finished with the page, and asked for this.
                unsafe { libc::munmap(address(), len) };
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            while !enough(asked.load(SeqCst), stale) {
                asked.fetch_add(1, SeqCst);
                unmapper.thread().unpark();
                let (rights, flags) =
                    (libc::PROT_READ | libc::PROT_WRITE, PRIVATE | libc::MAP_FIXED_NOREPLACE);
                // SAFETY: it replaces nothing, and once it succeeds the page is this thread's.
                let bytes = unsafe {
                    while libc::mmap(address(), len, rights, flags, -1, 0) != address() {}
                    slice::from_raw_parts_mut(address().cast::<u8>(), len)
                };
                stale += usize::from(!rig.device_sees(&mut bytes[..64]));
                // That may have been uncached, and the next round needs an entry to outdate.
                rig.cache.get(bytes).unwrap();
            }
        }));
        over.store(true, SeqCst);
        result.unwrap();
    });
    stale
}

/// Makes the kernel answer every probe with `EINVAL`, which means "clear", as if there were none.
fn take_the_probe_out() {
    answer_ioctl(libc::_IOWR::<[u64; 3]>(0xAA, 0x06), libc::EINVAL);
}

fn with_and_without_the_probe<R: Registrar>(new_rig: fn() -> Option<Rig<R>>, rounds: usize) {
    alone(|| {
        let Some(mut rig) = new_rig().filter(|_| can_watch()) else { return };
        let since = |start: Instant, seconds| start.elapsed() > Duration::from_secs(seconds);
        let start = Instant::now();
        assert_eq!(race(&mut rig, |done, _| done == rounds || done >= 200 && since(start, 10)), 0);
        assert!(rig.cache.stats().invalidations() >= 100, "{:?}", rig.cache.stats());

        take_the_probe_out();
        let start = Instant::now();
        let stale = race(&mut rig, |_, stale| stale > 0 || since(start, 120));
        assert!(stale > 0, "the race never happened, so the first half proves nothing");
    });
}

#[test]
fn io_uring_is_stale_only_with_the_probe_taken_out() {
    with_and_without_the_probe(Rig::ring, 10_000);
}

#[test]
#[ignore = "needs the guest"]
fn guest_verbs_is_stale_only_with_the_probe_taken_out() {
    with_and_without_the_probe(Rig::verbs, 500);
}

#[test]
fn io_uring_is_not_stale_without_userfaultfd() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_userfaultfd]);
        let Some(mut rig) = Rig::ring() else { return };
        assert_eq!(race(&mut rig, |done, _| done == 500), 0);
    });
}
