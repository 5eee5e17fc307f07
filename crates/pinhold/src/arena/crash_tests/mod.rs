//! Kills a real process before each write of each protocol, and then the process that recovers.

mod forgeries;
mod makers;
mod races;
mod scenes;
mod stops;

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use super::shared::at_unlock::unchecked;
use super::{Arena, ArenaBuilder, Block, View};

/// The writes that this process may still make, plus one; or 0 for any number.
static FUSE: AtomicU64 = AtomicU64::new(0);
/// The signal that this process gets when its writes are used up.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Runs before every write to an arena's metadata, and before every change to a disk's files.
#[inline]
pub(super) fn step() {
    // Relaxed: only a victim ever sets them, and they publish nothing.
    if FUSE.load(Relaxed) != 0 && FUSE.fetch_sub(1, Relaxed) == 1 {
        // SAFETY: the call takes no pointers.
        unsafe { libc::raise(SIGNAL.load(Relaxed)) };
    }
}

/// Marks the point in a victim from which its writes are counted.
#[derive(Clone, Copy)]
pub(super) struct Fuse(u64);

impl Fuse {
    pub(super) fn light(self) {
        FUSE.store(self.0 + 1, Relaxed);
    }
}

/// Runs `victim` in a child that is killed after `writes` writes, and says whether it was. Either
/// way the child leaves nothing in order.
pub(super) fn is_killed(writes: u64, victim: impl FnOnce(Fuse)) -> bool {
    is_signalled(libc::SIGKILL, writes, victim, || {})
}

/// Runs `victim` as `is_killed` does, with any signal. A stopped child goes on after `meanwhile`.
pub(super) fn is_signalled(
    signal: libc::c_int,
    writes: u64,
    victim: impl FnOnce(Fuse),
    meanwhile: impl FnOnce(),
) -> bool {
    // SAFETY: the tests here run alone, and the child ends with `_exit`.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        assert!(child >= 0);
        if child == 0 {
            SIGNAL.store(signal, Relaxed);
            libc::_exit(
                panic::catch_unwind(AssertUnwindSafe(|| victim(Fuse(writes)))).is_err().into(),
            );
        }
        libc::waitpid(child, &mut status, libc::WUNTRACED);
        let was_signalled = status != 0;
        if libc::WIFSTOPPED(status) {
            let outcome = panic::catch_unwind(AssertUnwindSafe(meanwhile));
            libc::kill(child, libc::SIGCONT);
            libc::waitpid(child, &mut status, 0);
            assert!(outcome.is_ok(), "the others failed after {writes} writes");
        }
        assert!(status == 0 || status == signal, "the victim failed after {writes} writes");
        was_signalled
    }
}

/// An arena with a survivor's data in it.
struct Stage {
    arena: Arena,
    blocks: Vec<Block>,
    views: Vec<View>,
}

impl Stage {
    fn new(settings: impl Fn(ArenaBuilder) -> ArenaBuilder) -> Self {
        let builder = Arena::anonymous().size(1 << 20).sub_pools_per_node(3).nodes([0]);
        let arena = settings(builder.client_id(0).lock_timeout(Duration::from_secs(60)));
        let arena = arena.create().unwrap();
        let blocks = [100, 5000, 9000].map(|len| filled(&arena, len)).into();
        arena.put("read", contents(300)).unwrap();
        let views =
            vec![arena.get("read").unwrap().unwrap(), filled(&arena, 200).freeze().unwrap()];
        Self { arena, blocks, views }
    }

    /// Asserts that the survivor can go on, has lost nothing, and gets all the space back.
    fn finish(self) {
        let Self { arena, blocks, views } = self;
        arena.check().unwrap();
        // Whatever is wrongly free is overwritten here.
        let mut rest = Vec::new();
        for len in [40_000, 4096, 100] {
            let is_safe = |_: &_| arena.when_full() == super::WhenFull::Refuse;
            let more =
                std::iter::repeat(()).take_while(is_safe).map_while(|()| arena.alloc(len).ok());
            rest.extend(more);
        }
        rest.iter_mut().for_each(|block| block.fill(0xff));
        let keys: Vec<_> = arena.keys().map(Result::unwrap).collect();
        assert_eq!(keys.len(), arena.key_count().unwrap());
        let values: Vec<_> = keys.iter().map(|key| arena.get(key).unwrap().unwrap()).collect();
        blocks.iter().for_each(|block| assert_whole(block));
        views.iter().chain(&values).for_each(|view| assert_whole(view));
        drop((blocks, views, values, rest));
        arena.clear().unwrap();
        if let Err(error) = arena.alloc(arena.capacity()) {
            panic!("{error}: {:#?}", arena.stats());
        }
        arena.check().unwrap();
        assert_eq!(arena.stats().unwrap().clients().len(), 1);
    }
}

/// The bytes of everything that has this length.
fn contents(len: usize) -> Vec<u8> {
    vec![(len % 251) as u8; len]
}

fn filled(arena: &Arena, len: usize) -> Block {
    let mut block = arena.alloc(len).unwrap();
    block.copy_from_slice(&contents(len));
    block
}

#[track_caller]
fn assert_whole(bytes: &[u8]) {
    assert!(bytes == contents(bytes.len()), "{} bytes have changed", bytes.len());
}

/// Kills `victim` before each of its writes in turn, on a new stage each time.
///
/// Each kill is tried twice: with the survivor recovering, and with a relay of rescuers before the
/// survivor, which are killed while they recover, each a few writes later than the last.
fn at_every_write<T>(
    set: impl Fn() -> (Stage, T),
    victim: impl Fn(&Arena, &T, Fuse),
    after: impl Fn(&Arena, T),
) {
    crate::testkit::alone(|| {
        let (mut writes, mut kills) = (0, 0);
        loop {
            let mut was_killed = false;
            for has_rescuers in [false, true] {
                // Every stage is set alike, and `finish` has checks of its own.
                let (stage, props) = if writes == 0 { set() } else { unchecked(&set) };
                was_killed = is_killed(writes, |fuse| victim(&stage.arena, &props, fuse));
                let rescue = |fuse: Fuse| {
                    stage.arena.member().client().unwrap();
                    fuse.light();
                    stage.arena.reclaim().unwrap();
                };
                let relay = (1..4).map(|leg| leg * (1 + writes % 29)).filter(|_| has_rescuers);
                kills += relay.filter(|&writes| is_killed(writes, rescue)).count();
                after(&stage.arena, props);
                unchecked(|| stage.finish());
                kills += usize::from(was_killed);
            }
            if !was_killed {
                break;
            }
            writes += 1;
        }
        println!("{writes} writes, {kills} kills");
        assert!(writes > 0);
    });
}
