//! What the arena's tests share.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::ops::{Deref, DerefMut};
use std::thread;
use std::time::Duration;

use pinhold::arena::ArenaBuilder;
use pinhold::{Arena, Block};
use pinhold_testkit::{ForkedChild, exit_after};
pub use pinhold_testkit::{KIB, MIB, Random, assert_fails};
use tempfile::TempDir;

pub fn anonymous(size: usize) -> Arena {
    Arena::anonymous().size(size).create().unwrap()
}

/// A client that keeps its sub-pool and its idle blocks when its thread moves to another node.
pub fn settled(arena: &Arena) -> Arena {
    Arena::anonymous().client_id(0).open_fd(arena).unwrap()
}

/// A new folder in `/dev/shm`, and a builder for the arena `a` in that folder.
pub fn named() -> (TempDir, ArenaBuilder) {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let builder = Arena::builder("a").folder(folder.path());
    (folder, builder)
}

pub fn block_of(arena: &Arena, seed: u64, len: usize) -> Block {
    let mut block = arena.alloc(len).unwrap();
    fill(&mut block, seed);
    block
}

/// One end of a two-way pipe between a test and its child.
pub struct Line(PipeReader, PipeWriter);

impl Line {
    pub fn send(&mut self, bytes: &[u8]) {
        self.1.write_all(bytes).unwrap();
    }

    pub fn receive<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).expect("the other side has failed");
        bytes
    }

    pub fn signal(&mut self) {
        self.send(&[0]);
    }

    pub fn wait(&mut self) {
        self.receive::<1>();
    }

    /// Signals the other side, and then waits for its signal.
    pub fn linger(&mut self) {
        self.signal();
        self.wait();
    }
}

/// A forked child with a [`Line`] to its parent. Only a test that runs alone may start a child,
/// because the child inherits the views of every arena that its parent has open.
pub struct Child {
    process: ForkedChild,
    pub line: Line,
}

impl Child {
    pub fn start(work: impl FnOnce(&mut Line)) -> Self {
        let (down, up) = (io::pipe().unwrap(), io::pipe().unwrap());
        let Some(process) = ForkedChild::fork() else {
            drop((down.1, up.0));
            exit_after(|| work(&mut Line(down.0, up.1)))
        };
        Self { process, line: Line(up.0, down.1) }
    }

    /// Starts a child, and waits for its first signal.
    pub fn ready(work: impl FnOnce(&mut Line)) -> Self {
        let mut child = Self::start(work);
        child.line.wait();
        child
    }

    /// Waits for the child to pass, and then closes the line.
    #[track_caller]
    pub fn join(mut self) {
        self.process.join();
    }
}

impl Deref for Child {
    type Target = ForkedChild;

    fn deref(&self) -> &ForkedChild {
        &self.process
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut ForkedChild {
        &mut self.process
    }
}

/// Bytes that differ from seed to seed, and from place to place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    // Doubling keeps this fast in a debug build. The period is prime, so that bytes which have
    // moved by whole cache lines do not match.
    let mut done = bytes.len().min(251);
    let mut random = Random(seed);
    bytes[..done].fill_with(|| random.bits() as u8);
    while done < bytes.len() {
        let more = done.min(bytes.len() - done);
        bytes.copy_within(..more, done);
        done += more;
    }
}

#[track_caller]
pub fn assert_filled(bytes: &[u8], seed: u64) {
    assert!(bytes == pattern(seed, bytes.len()), "{} bytes of seed {seed} changed", bytes.len());
}

/// Asserts that once the keys are gone, one block can take the whole arena.
#[track_caller]
pub fn assert_all_free(arena: &Arena) {
    arena.check().unwrap();
    arena.clear().unwrap();
    if let Err(error) = arena.alloc(arena.capacity()) {
        panic!("{error}\n{:#?}", arena.stats());
    }
    arena.check().unwrap();
}

/// Sleeps for `time` on the coarse clock, by which exports expire. That clock stands still while a
/// guest misses its timer ticks, so a plain sleep could be too short.
pub fn age_exports(time: Duration) {
    let now = || {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` is valid for writing.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) }, 0);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    };
    let end = now() + time;
    while now() < end {
        thread::sleep(Duration::from_millis(5));
    }
}
