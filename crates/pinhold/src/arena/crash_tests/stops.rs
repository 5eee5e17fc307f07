//! A client is stopped before a write, others work, and then it goes on with what it had read.

use std::time::{Duration, Instant};

use super::{Fuse, Stage, assert_whole, contents, filled, is_signalled};
use crate::ErrorKind::TimedOut;
use crate::arena::shared::at_unlock::unchecked;
use crate::arena::shared::{Patience, Segment};
use crate::arena::{Arena, Observer};

#[test]
fn at_every_write_of_a_bit_of_everything() {
    let victim = |arena: &Arena, fuse: Fuse| {
        arena.member().client().unwrap();
        fuse.light();
        let blocks = [700, 350_000].map(|len| arena.claim(filled(arena, len).export()).unwrap());
        let frozen = filled(arena, 9000).freeze().unwrap();
        arena.put("read", contents(8192)).unwrap();
        let value = arena.get("read").unwrap().unwrap();
        arena.reclaim().unwrap();
        blocks.iter().for_each(|block| assert_whole(block));
        [frozen, value].iter().for_each(|view| assert_whole(view));
    };
    crate::testkit::alone(|| {
        for writes in 0.. {
            let mut stage = Stage::new(|builder| builder);
            let arena = stage.arena.clone();
            let hasty = Arena::anonymous().lock_timeout(Duration::ZERO).open_fd(&arena).unwrap();
            drop(filled(&arena, 700));
            let file = crate::sys::shm::reopen(&arena.member().segment.file).unwrap();
            let observer = Observer(Segment::map(file, *arena.geometry(), Duration::ZERO).unwrap());
            let others = || {
                let mut keys = Vec::new();
                observer.keys_in_memory(|key, _| keys.push(key.to_vec()));
                assert_eq!(
                    (keys, observer.stats().unwrap().clients().len()),
                    (vec![b"read".into()], 3)
                );
                // The calls before the loop never wait for the stopped client.
                assert_whole(&arena.get("read").unwrap().unwrap());
                let block = arena.claim(stage.blocks.pop().unwrap().export()).unwrap();
                stage.views[1] = block.freeze().unwrap();
                stage.blocks.push(filled(&arena, 700));
                for outcome in [hasty.put("read", contents(500)), hasty.reclaim()] {
                    assert!(outcome.err().is_none_or(|error| error.kind() == TimedOut));
                }
            };
            let was_stopped =
                is_signalled(libc::SIGSTOP, writes, |fuse| victim(&arena, fuse), others);
            drop(hasty);
            unchecked(|| stage.finish());
            if !was_stopped {
                assert!(writes > 100);
                break;
            }
        }
    });
}

#[test]
fn a_sweep_that_was_stopped_takes_no_export_before_its_time() {
    const TIMEOUT: Duration = Duration::from_millis(300);
    crate::testkit::alone(|| {
        let arena = Arena::anonymous().size(1 << 20).nodes([0]).claim_timeout(TIMEOUT);
        let (arena, mut export) = (arena.create().unwrap(), None);
        let block = arena.claim(filled(&arena, 100).export()).unwrap();
        let sweep = |fuse: Fuse| {
            let heap = arena.member().client().unwrap().heap(0, Patience::Full).unwrap();
            fuse.light();
            heap.sweep(true).unwrap();
        };
        assert!(is_signalled(libc::SIGSTOP, 0, sweep, || {
            std::thread::sleep(TIMEOUT + TIMEOUT / 4);
            export = Some((Instant::now(), block.export()));
        }));
        let (made, handle) = export.unwrap();
        assert!(arena.claim(handle).is_ok() || made.elapsed() >= TIMEOUT);
    });
}
