//! `get_or_put`, between real processes.

use std::error::Error as StdError;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, io, thread};

use pinhold::arena::WhenFull;
use pinhold::{Arena, Error, ErrorKind, View};
use pinhold_testkit::{ForkedChild, alone_with_alarm, eventually, exit_after};

use crate::support::*;

fn get_or_put<V: AsRef<[u8]>>(
    arena: &Arena,
    key: impl AsRef<[u8]>,
    make: impl FnOnce() -> V,
) -> View {
    arena.get_or_put(key, || Ok::<_, Error>(make())).unwrap()
}

/// A child that is inside `make` for "key". When signalled, it makes "first" and expects `value`.
fn maker(arena: &Arena, value: &str) -> Child {
    Child::ready(|line| {
        let make = || {
            line.linger();
            "first"
        };
        assert_eq!(*get_or_put(arena, "key", make), *value.as_bytes());
    })
}

/// Children that have missed "key". Each would make "second", and expects `value`.
fn waiters(arena: &Arena, value: &str) -> [Child; 3] {
    let misses = arena.counters().misses();
    let make = || {
        assert!(arena.put_if_absent("taken over", "").unwrap(), "two waiters took over");
        "second"
    };
    let wait = |_: &mut Line| assert_eq!(*get_or_put(arena, "key", make), *value.as_bytes());
    let children = [(); 3].map(|()| Child::start(wait));
    eventually("all have missed", || arena.counters().misses() == misses + 3);
    children
}

#[test]
fn each_value_is_made_once_among_threads_and_processes() {
    alone_with_alarm(|| {
        let arena = anonymous(16 * MIB);
        let work = || {
            for key in 0..300u64 {
                let make = || {
                    assert!(arena.put_if_absent(format!("made {key}"), "").unwrap(), "made twice");
                    thread::sleep(Duration::from_micros(key % 3 * 300));
                    pattern(key, 50 * key as usize)
                };
                let view = get_or_put(&arena, key.to_le_bytes(), make);
                assert_eq!(*view, pattern(key, 50 * key as usize));
            }
        };
        let in_threads =
            |_: &mut Line| thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        [(); 6].map(|()| Child::start(in_threads)).into_iter().for_each(Child::join);
        assert_eq!(arena.counters().hits() + arena.counters().misses(), 24 * 300);
        assert_all_free(&arena);
    });
}

#[test]
fn a_slow_maker_is_awaited_for_longer_than_a_stopped_one() {
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        let (mut maker, waiters) = (maker(&arena, "first"), waiters(&arena, "first"));
        thread::sleep(Duration::from_secs(5));
        maker.line.signal();
        waiters.into_iter().chain([maker]).for_each(Child::join);
    });
}

#[test]
fn a_job_that_is_stopped_as_a_whole_goes_on_with_its_maker() {
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        let (mut maker, mut waiters) = (maker(&arena, "first"), waiters(&arena, "first"));
        waiters.iter_mut().chain([&mut maker]).for_each(|child| child.stop());
        thread::sleep(Duration::from_secs(3));
        waiters.iter_mut().for_each(|child| child.resume());
        thread::sleep(Duration::from_millis(100));
        maker.resume();
        maker.line.signal();
        waiters.into_iter().chain([maker]).for_each(Child::join);
    });
}

#[test]
fn one_waiter_takes_over_from_a_maker_that_is_killed() {
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        let (mut maker, waiters) = (maker(&arena, "first"), waiters(&arena, "second"));
        maker.kill();
        waiters.into_iter().for_each(Child::join);
        assert_all_free(&arena);
    });
}

#[test]
fn one_waiter_takes_over_from_a_maker_that_is_stopped() {
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        let (mut maker, waiters) = (maker(&arena, "second"), waiters(&arena, "second"));
        maker.stop();
        waiters.into_iter().for_each(Child::join);
        maker.resume();
        maker.line.signal();
        maker.join();
        assert_all_free(&arena);
    });
}

#[test]
fn a_plain_put_wins_and_ends_the_wait() {
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        let (mut maker, waiters) = (maker(&arena, "plain"), waiters(&arena, "plain"));
        arena.put("key", "plain").unwrap();
        waiters.into_iter().for_each(Child::join);
        maker.line.signal();
        maker.join();
    });
}

#[test]
fn a_failure_reaches_only_its_own_caller() {
    type Outcome = Result<Vec<u8>, Box<dyn StdError>>;
    /// What a `make` does, and the start of what its caller then hears.
    type Case = (fn() -> Outcome, &'static str);
    let cases: [Case; 3] = [
        (|| Err(io::Error::other("no such photo").into()), "no such photo"),
        (|| Ok(vec![0; 2 * MIB]), "cannot allocate"),
        (|| panic!("on purpose"), "a panic"),
    ];
    alone_with_alarm(|| {
        for (fail, words) in cases {
            let arena = anonymous(MIB);
            let mut maker = Child::ready(|line| {
                let make = || {
                    line.linger();
                    fail()
                };
                let call = || arena.get_or_put("key", make).unwrap_err().to_string();
                let heard = catch_unwind(AssertUnwindSafe(call)).unwrap_or("a panic".into());
                assert!(heard.starts_with(words), "{heard}");
                // It lives on, so only the end of its pledge lets the others go on.
                line.wait();
            });
            let waiters = waiters(&arena, "second");
            maker.line.signal();
            waiters.into_iter().for_each(Child::join);
            maker.line.signal();
            maker.join();
        }
    });
}

#[test]
fn a_block_becomes_the_value_with_no_copy() {
    let (arena, mut offset) = (anonymous(MIB), 0);
    let make = || arena.alloc(5000).inspect(|block| offset = block.offset());
    assert_eq!(arena.get_or_publish("key", make).unwrap().offset(), offset);
    let late = || arena.put("other", "early").and_then(|()| arena.alloc(5000));
    assert_eq!(*arena.get_or_publish("other", late).unwrap(), *b"early");
    let foreign = arena.get_or_publish("third", || anonymous(MIB).alloc(1));
    assert_fails(foreign, ErrorKind::InvalidInput, "another arena");
    let too_long = arena.get_or_publish([0; 4097], || -> pinhold::Result<_> { unreachable!() });
    assert_fails(too_long, ErrorKind::InvalidInput, "4097 bytes");
}

#[test]
fn a_make_may_ask_for_its_own_key_also_in_a_forked_child() {
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        let other = Arena::from_fd(&arena).unwrap();
        let view =
            get_or_put(&arena, "a", || [&*get_or_put(&other, "a", || "in"), b"out"].concat());
        assert_eq!(*view, *b"in");
        let fork = || {
            Child::start(|_| drop(get_or_put(&arena, "b", || "child"))).join();
            "parent"
        };
        assert_eq!(*get_or_put(&arena, "b", fork), *b"child");
    });
}

#[test]
fn a_child_that_leaves_make_does_not_end_its_parents_pledge() {
    alone_with_alarm(|| {
        let arena = &anonymous(MIB);
        thread::scope(|scope| {
            let wait = || get_or_put(arena, "key", || "second");
            let mut waiter = None;
            let make = || -> Result<_, Box<dyn StdError>> {
                ForkedChild::fork().ok_or("this is the child")?.join();
                waiter = Some(scope.spawn(wait));
                eventually("it has missed", || arena.counters().misses() == 2);
                thread::sleep(Duration::from_millis(200));
                Ok("first")
            };
            if arena.get_or_put("key", make).is_err() {
                exit_after(|| ());
            }
            assert_eq!(*waiter.unwrap().join().unwrap(), *b"first");
        });
    });
}

#[test]
fn makers_that_need_each_others_values_go_on() {
    alone_with_alarm(|| {
        let (arena, all_inside) = (anonymous(MIB), Barrier::new(3));
        let make = |own: u8| {
            all_inside.wait();
            get_or_put(&arena, [(own + 1) % 3], || "leaf").to_vec()
        };
        let work = |own| assert_eq!(*get_or_put(&arena, [own], || make(own)), *b"leaf");
        thread::scope(|scope| (0..3).for_each(|own| _ = scope.spawn(move || work(own))));
    });
}

#[test]
fn makers_that_need_one_slow_value_wait_for_it() {
    let (arena, makes) = (anonymous(MIB), AtomicUsize::new(0));
    let shared = || {
        thread::sleep(Duration::from_millis(300));
        [makes.fetch_add(1, Relaxed) as u8]
    };
    let work = |own: u8| get_or_put(&arena, [own], || get_or_put(&arena, "shared", shared));
    thread::scope(|scope| (0..4).for_each(|own| _ = scope.spawn(move || work(own))));
    assert_eq!(makes.into_inner(), 1);
}

#[test]
fn a_full_table_of_pledges_stops_nobody_and_the_dead_leave_it() {
    /// Pledges `depth` keys, each inside the `make` of the last.
    fn nest(arena: &Arena, depth: u32, innermost: &mut dyn FnMut()) {
        let Some(depth) = depth.checked_sub(1) else { return innermost() };
        let make = || {
            nest(arena, depth, innermost);
            "value"
        };
        get_or_put(arena, depth.to_le_bytes(), make);
    }
    alone_with_alarm(|| {
        // Its table has 128 places.
        let arena = anonymous(MIB);
        let mut child = Child::ready(|line| nest(&arena, 400, &mut || line.linger()));
        assert_eq!(*get_or_put(&arena, "one more", || "value"), *b"value");
        child.kill();
        let (mut maker, waiters) = (maker(&arena, "first"), waiters(&arena, "first"));
        thread::sleep(Duration::from_millis(100));
        maker.line.signal();
        waiters.into_iter().chain([maker]).for_each(Child::join);
    });
}

#[test]
fn every_caller_gets_its_value_in_an_arena_that_evicts_all_the_time() {
    alone_with_alarm(|| {
        let arena = Arena::anonymous().size(4 * MIB).when_full(WhenFull::Evict).create().unwrap();
        let work = |seed| {
            let mut random = Random(seed);
            for key in (0..400).map(|_| random.bits() % 200) {
                assert_filled(
                    &get_or_put(&arena, key.to_le_bytes(), || pattern(key, 60 * KIB)),
                    key,
                );
            }
        };
        [1, 1, 2, 3].map(|seed| Child::start(|_| work(seed))).into_iter().for_each(Child::join);
        assert!(arena.counters().evictions() > 0);
        assert_all_free(&arena);
    });
}

#[test]
fn the_thread_for_heartbeats_ends_by_itself() {
    let has_pulse = || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut names = threads.flat_map(|thread| fs::read(thread.path().join("comm")));
        names.any(|name| name == b"pinhold-pulse\n")
    };
    alone_with_alarm(|| {
        let arena = anonymous(MIB);
        for key in ["first", "second"] {
            let make = || {
                eventually("it starts", has_pulse);
                "value"
            };
            get_or_put(&arena, key, make);
            eventually("it ends", || !has_pulse());
        }
    });
}

#[test]
fn a_value_that_came_meanwhile_needs_no_room_for_a_second() {
    for when_full in [WhenFull::Refuse, WhenFull::Evict] {
        let arena = Arena::anonymous().size(MIB).when_full(when_full).create().unwrap();
        let make = || arena.put("key", pattern(1, 600 * KIB)).map(|()| pattern(2, 600 * KIB));
        assert_filled(&arena.get_or_put("key", make).unwrap(), 1);
    }
}
