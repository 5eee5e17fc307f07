//! A client dies or is stopped inside `get_or_put`, and another gets a value all the same.

use super::{Fuse, Stage, assert_whole, at_every_write, contents, filled, is_killed, is_signalled};
use crate::arena::shared::{Pledge, Pledged};
use crate::arena::{Arena, Waited};
use crate::{Error, View};

fn get_or_put(arena: &Arena, len: usize) -> View {
    arena.get_or_put("made", || Ok::<_, Error>(contents(len))).unwrap()
}

#[test]
fn making_a_value() {
    let victim = |arena: &Arena, (): &(), fuse: Fuse| {
        fuse.light();
        let publish = || {
            assert_whole(&get_or_put(arena, 100));
            Ok::<_, Error>(filled(arena, 8192))
        };
        assert_whole(&arena.get_or_publish("outer", publish).unwrap());
    };
    at_every_write(
        || (Stage::new(|builder| builder), ()),
        victim,
        |arena, ()| {
            assert_whole(&get_or_put(arena, 200));
            assert_whole(
                &arena.get_or_publish("outer", || Ok::<_, Error>(filled(arena, 300))).unwrap(),
            );
        },
    );
}

/// The dead client has pledged the key itself, and so many others that every bucket is full.
#[test]
fn taking_over_from_a_dead_maker() {
    let set = || {
        let stage = Stage::new(|builder| builder);
        is_killed(0, |_| {
            let client = stage.arena.member().client().unwrap();
            client.pledge(b"made");
            (0..2000u32).for_each(|key| _ = client.pledge(&key.to_le_bytes()));
        });
        (stage, ())
    };
    let take_over = |arena: &Arena| {
        assert_whole(&get_or_put(arena, 100));
        let mut vacancy = arena.vacancy(b"other").unwrap();
        while !matches!(vacancy.wait().unwrap(), Waited::Make) {}
        let client = arena.member().client().unwrap();
        assert!(matches!(client.pledge(b"other"), Pledged::Foreign(_)), "it got no place");
    };
    let victim = |arena: &Arena, (): &(), fuse: Fuse| {
        arena.member().client().unwrap();
        fuse.light();
        take_over(arena);
    };
    at_every_write(set, victim, |arena, ()| take_over(arena));
}

#[test]
fn waiting_for_a_maker_while_making_another_value() {
    let set = || {
        let stage = Stage::new(|builder| builder);
        let pledged = stage.arena.member().client().unwrap().pledge(b"made");
        let Pledged::Own(pledge) = pledged else { panic!("the table is empty") };
        (stage, pledge)
    };
    let victim = |arena: &Arena, _: &Pledge, fuse: Fuse| {
        let (mut own, mut foreign) =
            (arena.vacancy(b"own").unwrap(), arena.vacancy(b"made").unwrap());
        assert!(matches!(own.wait().unwrap(), Waited::Make));
        fuse.light();
        assert!(matches!(foreign.wait().unwrap(), Waited::NotYet));
    };
    at_every_write(set, victim, |arena, pledge| {
        let segment = &arena.member().segment;
        assert_whole(&arena.get_or_put("own", || Ok::<_, Error>(contents(70))).unwrap());
        assert!(pledge.stands(segment));
        pledge.end(segment);
        assert_whole(&get_or_put(arena, 100));
    });
}

#[test]
fn a_maker_gets_its_value_though_that_is_removed_at_once() {
    crate::testkit::alone(|| {
        let mut removals = 0;
        for writes in 0.. {
            let stage = Stage::new(|builder| builder);
            let hasty = Arena::anonymous().lock_timeout(std::time::Duration::ZERO);
            let hasty = hasty.open_fd(&stage.arena).unwrap();
            let victim = |fuse: Fuse| {
                let make = || Ok::<_, Error>(contents(9000)).inspect(|_| fuse.light());
                let view = stage.arena.get_or_put("made", make).unwrap();
                assert_eq!(*view, contents(9000));
            };
            let remove_and_overwrite = || {
                if hasty.remove_key("made").is_ok_and(|was_there| was_there) {
                    hasty.reclaim().unwrap();
                    let blocks = std::iter::from_fn(|| hasty.alloc(9000).ok());
                    Vec::from_iter(blocks).iter_mut().for_each(|block| block.fill(0xff));
                    removals += 1;
                }
            };
            let was_stopped = is_signalled(libc::SIGSTOP, writes, victim, remove_and_overwrite);
            drop(hasty);
            stage.finish();
            if !was_stopped {
                break;
            }
        }
        assert!(removals > 0);
    });
}
