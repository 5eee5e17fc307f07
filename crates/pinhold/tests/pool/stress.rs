//! Many threads at once. Each buffer carries its owner's mark, which reveals a buffer that is
//! handed out twice, or whose slab ends while it is in use.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use pinhold::{Buffer, ErrorKind, Pool};
use pinhold_testkit::{Fake, Random, alone, refuse_system_calls};

use crate::support::*;

const THREADS: usize = 4;

struct Marked(Buffer<Fake>, u64);

impl Marked {
    fn new(mut buffer: Buffer<Fake>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mark = NEXT.fetch_add(1, Relaxed);
        *buffer.first_chunk_mut().unwrap() = mark.to_ne_bytes();
        *buffer.last_chunk_mut().unwrap() = mark.to_ne_bytes();
        Self(buffer, mark)
    }
}

impl Drop for Marked {
    fn drop(&mut self) {
        let ends = [self.0.first_chunk(), self.0.last_chunk()];
        assert_eq!(ends, [Some(&self.1.to_ne_bytes()); 2], "another owner wrote here");
        assert!(self.0.key().covers(&self.0));
    }
}

/// Runs `step` on several threads, with random numbers, and `meddle` on one more thread.
fn storm(step: impl Fn(usize) + Sync, meddle: impl Fn() + Sync) {
    let (end, done) = (Instant::now() + Duration::from_secs(1), AtomicBool::new(false));
    let work = |seed: usize| {
        let mut random = Random(seed as u64);
        for turn in 0.. {
            if turn >= 300 && Instant::now() > end {
                break;
            }
            step(random.below(1 << 31));
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                meddle();
                thread::sleep(Duration::from_micros(100));
            }
        });
        let workers: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
        let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        done.store(true, SeqCst);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}

/// Two pools fight over a small budget, and buffers change threads in bursts.
fn churn(midway: impl Fn() + Sync) {
    let rig = Rig::new(2 * MIB);
    let pools = [rig.pool(), rig.builder().class(KIB, 200).class(UNIT, 8).build().unwrap()];
    let shelves: [Mutex<Vec<Marked>>; 3] = Default::default();
    let step = |dice: usize| {
        let (pool, len) = (&pools[dice % 2], [16, KIB, KIB, 5000, UNIT, 3 * UNIT][dice / 2 % 6]);
        let get = if dice / 12 % 4 == 1 { Pool::try_get } else { Pool::get };
        let refused = |error: &pinhold::Error| {
            assert!(
                matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::WouldBlock),
                "{error}"
            );
        };
        let burst = (0..dice / 48 % 100).map_while(|_| get(pool, len).inspect_err(refused).ok());
        let mut burst: Vec<_> = burst.map(Marked::new).collect();
        let hold = burst.last().map(|last| find(&rig.domain, &last.0).unwrap());
        assert!(rig.pinned() <= 2 * MIB);
        if let Some(shelf) = shelves.get(dice / 4800 % 6) {
            std::mem::swap(&mut burst, &mut shelf.lock().unwrap());
        }
        drop(burst);
        assert!(hold.is_none_or(|hold| rig.fake.is_live(hold.key())));
    };
    storm(step, || {
        pools.iter().for_each(|pool| _ = pool.trim());
        midway();
    });
    drop(shelves);
    for pool in &pools {
        assert!(pool.stats().classes().iter().all(|class| class.used() == 0));
        pool.trim().unwrap();
    }
    rig.assert_empty();
}

#[test]
fn no_buffer_is_handed_out_twice() {
    churn(|| ());
}

#[test]
fn nor_without_membarrier() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_membarrier]);
        churn(|| ());
    });
}

#[test]
fn nor_when_membarrier_is_refused_midway() {
    alone(|| {
        let calls = AtomicU64::new(0);
        churn(|| {
            if calls.fetch_add(1, Relaxed) == 10 {
                refuse_system_calls(&[libc::SYS_membarrier]);
            }
        });
    });
}

#[test]
fn a_class_with_enough_for_all_never_refuses() {
    let rig = Rig::new(64 * MIB);
    let builder = || rig.builder().class(KIB, THREADS * 20).temporary(false);
    let burst = |pool: &Pool<Fake>| {
        (0..20).map(|_| Marked::new(pool.get(KIB).unwrap())).collect::<Vec<_>>()
    };
    let pool = builder().build().unwrap();
    storm(|_| drop(burst(&pool)), || _ = pool.trim());
}

#[test]
fn a_budget_with_enough_for_all_never_refuses() {
    // Each slab is one buffer, and each thread has at most two units out.
    let rig = Rig::new(THREADS * 2 * UNIT);
    let pools = [rig.pool(), rig.pool()];
    let step =
        |dice: usize| drop(Marked::new(pools[dice % 2].get((1 + dice / 2 % 2) * UNIT).unwrap()));
    storm(step, || _ = pools[0].trim());
}

#[test]
fn no_waiter_misses_its_wake_up() {
    let rig = Rig::new(4 * UNIT);
    let limited = rig.builder().class(KIB, 1).class(UNIT, 1).class(3 * UNIT, 1).temporary(false);
    let pools =
        [rig.pool(), limited.build().unwrap(), rig.builder().reserve(UNIT).build().unwrap()];
    // A lost wake-up shows only if no later one makes up for it, so all threads meet often.
    let meeting = Barrier::new(THREADS);
    let work = |thread: usize| {
        let (mut longest, mut random) = (Duration::ZERO, Random(thread as u64));
        for _ in 0..1000 {
            let dice = random.below(1 << 24);
            let (pool, len) = (&pools[dice % 3], [KIB, UNIT, 2 * UNIT, 3 * UNIT][dice / 3 % 4]);
            let timeout = if dice / 12 % 5 == 1 { Duration::ZERO } else { LONG };
            meeting.wait();
            let began = Instant::now();
            let buffer = pool.get_timeout(len, timeout).map(Marked::new);
            let served = buffer.is_ok() || timeout.is_zero();
            longest = longest.max(if served { began.elapsed() } else { LONG });
            thread::yield_now();
        }
        assert!(longest < LONG, "a waiter failed, or was saved only by its timeout");
    };
    thread::scope(|scope| (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread))));
    drop(pools);
    rig.assert_empty();
}

#[test]
fn a_pool_may_end_while_other_threads_return_its_buffers() {
    let rig = Rig::new(64 * MIB);
    for _ in 0..200 {
        let (pool, start) = (rig.pool(), Barrier::new(3));
        thread::scope(|scope| {
            for _ in 0..2 {
                let (pool, start) = (pool.clone(), &start);
                scope.spawn(move || {
                    let buffers: Vec<_> =
                        take(&pool, 150, KIB).into_iter().map(Marked::new).collect();
                    drop(pool);
                    start.wait();
                    drop(buffers);
                });
            }
            start.wait();
            drop(pool);
        });
        rig.assert_empty();
    }
}
