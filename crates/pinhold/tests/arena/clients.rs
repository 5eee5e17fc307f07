//! Who counts as dead, and what a stopped client can delay.

use std::mem::forget;
use std::thread;
use std::time::Duration;

use pinhold::arena::WhenFull;
use pinhold::{Arena, ErrorKind};
use pinhold_testkit::{alone, skip};

use crate::support::*;

/// An arena of 4 MiB with one sub-pool, however many nodes the machine has.
fn in_one_piece() -> Arena {
    Arena::anonymous().size(4 * MIB).nodes([0]).create().unwrap()
}

/// Owns, holds and freezes a quarter of such an arena each.
fn hoard(arena: &Arena) {
    arena.put("held", pattern(1, MIB)).unwrap();
    forget((arena.get("held"), arena.remove_key("held"), block_of(arena, 2, MIB)));
    forget(arena.alloc(MIB).unwrap().freeze());
}

#[test]
fn what_the_dead_had_comes_back_and_what_the_living_have_does_not() {
    alone(|| {
        let arena = in_one_piece();
        for _ in 0..25 {
            let mut child = Child::ready(|line| {
                // Neither a thread's end nor closing another descriptor is a death.
                thread::scope(|scope| _ = scope.spawn(|| hoard(&arena)));
                drop(Arena::from_fd(&arena));
                line.linger();
            });
            child.stop();
            assert_fails(arena.alloc(MIB), ErrorKind::Exhausted, "no free run");
            let stats = arena.stats().unwrap();
            let it = stats.clients().iter().find(|client| client.pid() == child.pid()).unwrap();
            assert_eq!(
                (it.is_alive(), it.blocks(), it.owned_bytes(), it.views()),
                (true, 1, MIB, 2)
            );
            child.kill();
        }
        assert_all_free(&arena);
    });
}

#[test]
fn what_the_dead_had_comes_back_before_anything_is_evicted() {
    alone(|| {
        let builder = Arena::anonymous().size(4 * MIB).nodes([0]).when_full(WhenFull::Evict);
        let arena = builder.create().unwrap();
        let mut child = Child::ready(|line| {
            hoard(&arena);
            line.linger();
        });
        child.kill();
        (0..50u8).for_each(|key| arena.put([key], pattern(1, 64 * KIB)).unwrap());
        assert_eq!(arena.stats().unwrap().evictions(), 0);
    });
}

#[test]
fn a_newcomer_that_meets_one_dead_client_buries_all() {
    alone(|| {
        let arena = anonymous(16 * MIB);
        let mut child = Child::ready(|line| {
            (0..100).for_each(|_| forget(Arena::from_fd(&arena).unwrap().alloc(64)));
            line.linger();
        });
        child.kill();
        assert_eq!(Arena::from_fd(&arena).unwrap().stats().unwrap().clients().len(), 2);
    });
}

/// With this many clients, each refusal but the first falls into the pause after a round.
#[test]
fn an_idle_block_is_found_right_after_a_refusal() {
    alone(|| {
        let arena = anonymous(16 * MIB);
        let _crowd = Vec::from_iter((0..300).map(|_| Arena::from_fd(&arena).unwrap()));
        let other = settled(&arena);
        let mut blocks = Vec::from_iter(std::iter::from_fn(|| other.alloc(4096).ok()));
        let mut taken = Vec::new();
        for _ in 0..200 {
            assert_fails(arena.alloc(4096), ErrorKind::Exhausted, "no free run");
            blocks.pop();
            taken.push(arena.alloc(4096).unwrap());
        }
    });
}

#[test]
fn a_death_is_seen_across_pid_namespaces() {
    alone(|| {
        let arena = in_one_piece();
        let mut outer = Child::start(|line| {
            let unshare = |flags| {
                // SAFETY: the call takes no pointers.
                unsafe { libc::unshare(flags) == 0 }
            };
            let works =
                unshare(libc::CLONE_NEWPID) || unshare(libc::CLONE_NEWPID | libc::CLONE_NEWUSER);
            line.send(&[works.into()]);
            if works {
                let mut inner = Child::ready(|line| {
                    assert_eq!(std::process::id(), 1);
                    hoard(&arena);
                    line.linger();
                });
                line.linger();
                inner.kill();
            }
        });
        if outer.line.receive() == [0] {
            return skip("it needs a PID namespace");
        }
        outer.line.wait();
        assert!(arena.alloc(MIB).is_err());
        outer.line.signal();
        outer.join();
        assert_all_free(&arena);
    });
}

#[test]
fn a_stopped_client_delays_no_reader_and_no_allocation_that_has_room_elsewhere() {
    alone(|| {
        let builder =
            Arena::anonymous().size(8 * MIB).nodes([0]).sub_pools_per_node(2).client_id(0);
        let arena = builder.lock_timeout(Duration::from_millis(30)).create().unwrap();
        arena.put("key", "value").unwrap();
        let mut child = Child::ready(|line| {
            line.signal();
            loop {
                drop(arena.alloc(100 * KIB));
            }
        });
        let mut stopped_in_the_lock = 0;
        while stopped_in_the_lock < 3 {
            let mine = arena.alloc(200 * KIB).unwrap();
            child.stop();
            if let Err(error) = arena.stats() {
                assert_fails(
                    Err::<(), _>(error),
                    ErrorKind::TimedOut,
                    &format!("process {}", child.pid()),
                );
                stopped_in_the_lock += 1;
            }
            drop((mine, arena.alloc(300 * KIB).unwrap(), arena.get("key").unwrap().unwrap()));
            child.resume();
            thread::sleep(Duration::from_millis(1));
        }
        child.kill();
        assert_all_free(&arena);
    });
}

#[test]
fn four_thousand_and_ninety_six_clients_fit() {
    alone(|| {
        let mut files = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `files` is valid for both calls.
        unsafe {
            libc::getrlimit(libc::RLIMIT_NOFILE, &mut files);
            files.rlim_cur = files.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &files);
        }
        let arena = anonymous(64 * MIB);
        // Each client takes two descriptors, so they are spread over processes.
        let share = (files.rlim_max as usize / 3).min(1024);
        let crowd = |first: usize| {
            Child::ready(|line| {
                let join = |_| Arena::from_fd(&arena).unwrap().alloc(64).unwrap();
                let _blocks: Vec<_> = (first..4096.min(first + share)).map(join).collect();
                line.linger();
            })
        };
        let mut crowds: Vec<_> = (1..4096).step_by(share).map(crowd).collect();
        assert_fails(Arena::from_fd(&arena), ErrorKind::Exhausted, "all the 4096 clients");
        crowds.pop().unwrap().kill();
        Arena::from_fd(&arena).unwrap();
        drop(crowds);
        assert_all_free(&arena);
    });
}
