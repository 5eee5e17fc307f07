//! Models of a hit against the end of its memory: the seal, the logs and the monitor's reports.

use std::ops::Range;
use std::sync::Arc;

use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::thread::spawn;

use super::log::{Log, Swept};
use super::reports::Reports;
use super::seal::RangeEntry;
use crate::memory::hazard::{LIVE, Life};
use crate::runtime::model::{check, race};

const SHORT: Range<usize> = 0x1010..0x3010;
const LONG: Range<usize> = 0x1020..0x9020;
const IN_BOTH: Range<usize> = 0x2000..0x3000;

fn tracked_entry() -> &'static RangeEntry {
    let entry = Box::leak(Box::new(RangeEntry::default()));
    assert!(entry.begin(&SHORT));
    entry
}

/// Two references to one value, of which the first is for another thread.
fn shared<T>(value: T) -> (Arc<T>, Arc<T>) {
    let value = Arc::new(value);
    (value.clone(), value)
}

#[test]
fn a_hit_on_a_reused_address_finds_the_seal_broken() {
    check(|| {
        let entry = tracked_entry();
        let (_, seal) = entry.seal(SHORT.start, &SHORT).unwrap();
        // The flag stands for the allocator's own hand-over of the address.
        let (freed, reused) = shared(AtomicBool::new(false));
        let freer = spawn(move || {
            assert_eq!(entry.end(SHORT.start), Some(SHORT));
            freed.store(true, Release);
        });
        if reused.load(Acquire) {
            assert!(entry.begin(&SHORT) && entry.seal(SHORT.start, &SHORT).is_some());
            assert!(!seal.is_intact());
        }
        freer.join().unwrap();
    });
}

#[test]
fn a_seal_is_for_one_generation_and_its_end_is_reported() {
    check(|| {
        let entry = tracked_entry();
        let owner = spawn(move || {
            let reported = entry.end(SHORT.start);
            assert!(entry.begin(&LONG));
            reported
        });
        let sealed = entry.seal(SHORT.start, &IN_BOTH);
        let reported = owner.join().unwrap();
        if let Some((range, seal)) = sealed {
            assert_eq!(seal.is_intact(), range == LONG);
            assert_eq!(reported.is_some(), range == SHORT);
        }
    });
}

/// The hooks search entries that other threads are changing.
#[test]
fn a_search_never_finds_the_extent_of_an_earlier_generation() {
    let ended = || Some(tracked_entry()).inspect(|entry| _ = entry.end(SHORT.start)).unwrap();
    race::<&RangeEntry, _>(
        ended,
        [|it| assert!(it.begin(&LONG)), |it| assert_ne!(it.range(SHORT.start), Some(SHORT))],
        |_| (),
    );
}

#[test]
fn a_new_extent_is_never_overwritten_by_the_last() {
    check(|| {
        let entry = &*Box::leak(Box::new(RangeEntry::default()));
        let other = spawn(move || entry.begin(&SHORT).then(|| entry.end(SHORT.start)));
        let began = entry.begin(&LONG);
        other.join().unwrap();
        assert_eq!(entry.range(LONG.start), began.then_some(LONG));
    });
}

#[test]
fn whoever_breaks_a_seal_finds_the_sealers_listener() {
    let breakers: [fn(&RangeEntry) -> bool; 2] =
        [|entry| entry.end(SHORT.start).is_some(), RangeEntry::renew];
    for breaks in breakers {
        check(move || {
            let entry = tracked_entry();
            let (added, listener) = shared(AtomicBool::new(false));
            let breaker = spawn(move || assert!(!breaks(entry) || listener.load(Relaxed)));
            added.store(true, Relaxed);
            entry.seal(SHORT.start, &SHORT);
            breaker.join().unwrap();
        });
    }
}

#[test]
fn a_sweep_that_reads_a_report_finds_the_seal_broken() {
    check(|| {
        let entry = tracked_entry();
        let (_, seal) = entry.seal(SHORT.start, &SHORT).unwrap();
        let (written, log) = shared(Log::new());
        let freer = spawn(move || written.push(entry.end(SHORT.start).unwrap()));
        assert!(log.head() == 0 || !seal.is_intact());
        freer.join().unwrap();
    });
}

#[test]
fn a_log_with_one_writer_has_no_half_written_event() {
    let read = |log: &Log| assert!(log.head() == 0 || log.get(0) == Some(IN_BOTH));
    race(Log::new, [|log| log.push_alone(IN_BOTH), read], |_| ());
}

#[test]
fn a_watched_hit_sees_either_the_event_or_the_sweep() {
    type Watched = (Log, Swept, Life);
    fn unmapped() -> Watched {
        let (log, life) = (Log::new(), Life::default());
        log.push_alone(SHORT);
        life.begin(0);
        life.open();
        (log, Swept::new(0), life)
    }
    fn sweep((log, swept, life): &Watched) {
        swept.advance(|_| {
            life.close();
            log.head()
        });
    }
    fn hit((log, swept, life): &Watched) {
        assert!(!swept.spares(log, (&SHORT, 0), || life.load() & LIVE != 0));
    }
    race(unmapped, [sweep, hit], |_| ());
}

#[test]
fn a_watched_hit_after_a_clear_probe_sees_the_unmap() {
    check(|| {
        // The flag stands for the kernel: memory is gone, and the event has been read or not.
        // The kernel orders nothing by its count, so the fences must be ours.
        let (for_monitor, for_hit) = shared((Reports::new(), AtomicBool::new(false)));
        let monitor = spawn(move || {
            let (reports, read) = &*for_monitor;
            reports.note(|| {
                read.store(true, Relaxed);
                [SHORT].into_iter()
            });
        });
        let (reports, read) = &*for_hit;
        if reports.settle(|| read.load(Relaxed)) {
            assert!(!reports.log.spares(&SHORT, 0));
        }
        monitor.join().unwrap();
    });
}
