//! A hot path makes no system call, and writes no cache line that another thread writes. Two cores
//! cannot show that by timing, so these tests trace the stores themselves.

use std::hint::black_box;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use pinhold::{Access, Arena, Cache, Pool};
use pinhold_testkit::{Fake, alone};

use crate::trace::lines_written;

#[derive(Debug, PartialEq)]
enum Verdict {
    Clean,
    SystemCall,
    SharedLines(usize),
}

/// Warms `work` up on two threads, and then traces it on each.
fn verdict(work: impl Fn() + Sync) -> Verdict {
    let (turn, together) = (Mutex::new(()), Barrier::new(2));
    let in_turn = |rounds| {
        let _turn = turn.lock().unwrap();
        (0..rounds).for_each(|_| work());
    };
    let trace = || {
        for _ in 0..2 {
            in_turn(300);
            together.wait();
        }
        let lines = turn.lock().map(|_turn| lines_written(|| (0..20).for_each(|_| work())));
        together.wait();
        lines.unwrap()
    };
    let traces = thread::scope(|scope| [scope.spawn(trace), scope.spawn(trace)].map(|t| t.join()));
    let [Some(one), Some(other)] = traces.map(Result::unwrap) else { return Verdict::SystemCall };
    assert!(!one.is_empty() && !other.is_empty(), "the tracer saw no store at all");
    match one.intersection(&other).count() {
        0 => Verdict::Clean,
        shared => Verdict::SharedLines(shared),
    }
}

#[test]
fn the_tracer_sees_a_shared_count_a_lock_and_a_system_call() {
    alone(|| {
        let (shared, lock) = (Arc::new(0), Box::new(Mutex::new(())));
        assert_eq!(verdict(|| drop(black_box(shared.clone()))), Verdict::SharedLines(1));
        assert_eq!(verdict(|| drop(black_box(lock.lock()))), Verdict::SharedLines(1));
        assert_eq!(verdict(thread::yield_now), Verdict::SystemCall);
    });
}

#[test]
fn pool() {
    alone(|| {
        let pool = Pool::builder(&Fake::new().domain(256 << 20)).build().unwrap();
        for len in [0, 1000, 64 << 10, 1 << 20] {
            let get = || {
                let buffers = [pool.get(len).unwrap(), pool.get(len).unwrap()];
                black_box(buffers[0].key());
            };
            assert_eq!(verdict(get), Verdict::Clean, "{len} bytes");
        }
    });
}

#[test]
fn cache() {
    alone(|| {
        let domain = Fake::new().domain(256 << 20);
        let cache = Cache::builder(&domain).max_regions(16).build().unwrap();
        let buffer = Pool::builder(&domain).build().unwrap().get(5000).unwrap();
        let (small, large) = (vec![0; 4096], vec![0; 64 << 20]);
        let hit = || {
            let holds = [&small[..], &large, &buffer].map(|bytes| cache.get(bytes).unwrap());
            black_box(holds[0].key());
        };
        assert_eq!(verdict(hit), Verdict::Clean);
        let remote_hit = || {
            let rights = [Access::REMOTE_READ, Access::REMOTE_WRITE];
            // SAFETY: the bytes outlive the holds, and the fake has no peers.
            black_box(rights.map(|it| unsafe { cache.get_raw(small.as_ptr(), 100, it) }.unwrap()));
        };
        assert_eq!(verdict(remote_hit), Verdict::Clean);
    });
}

#[test]
fn arena() {
    alone(|| {
        let arena = Arena::anonymous().size(48 << 20).create().unwrap();
        for len in [64, 4096, 60_000] {
            assert_eq!(verdict(|| drop(arena.alloc(len).unwrap())), Verdict::Clean, "{len} bytes");
        }
        arena.put("key", b"value").unwrap();
        assert_eq!(verdict(|| drop(arena.get("key").unwrap().unwrap())), Verdict::Clean);
    });
}
