//! A dataset, its files, and the memory that a side may use.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use pinhold::Arena;
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
/// What a side gets beyond the dataset's `memory`, for its code and its buffers.
const ALLOWANCE: usize = 64 * MIB;

pub type Key = [u8; 15];

pub struct Dataset {
    pub count: usize,
    /// Every key has this value.
    pub value: Vec<u8>,
    pub memory: usize,
    root: TempDir,
}

fn key(number: usize) -> Key {
    format!("sample/{number:08}").as_bytes().try_into().expect("it fits")
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let (start, outcome) = (Instant::now(), work());
    (start.elapsed().as_secs_f64(), outcome)
}

impl Dataset {
    pub fn new(count: usize, len: usize, memory: usize) -> Result<Self> {
        let mut value = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut value);
        Ok(Self { count, value, memory, root: tempfile::tempdir()? })
    }

    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.path().join(name);
        Ok(fs::create_dir_all(&path).map(|()| path)?)
    }

    pub fn keys(&self) -> Vec<Key> {
        (0..self.count).map(key).collect()
    }

    pub fn shuffled(&self) -> Vec<Key> {
        let mut keys = self.keys();
        fastrand::shuffle(&mut keys);
        keys
    }

    /// A new arena on the dataset's disk.
    pub fn open(&self) -> Result<Arena> {
        let size = 2 * self.count * (self.value.len() + 200);
        Ok(Arena::anonymous().size(self.memory).disk(self.folder("pinhold")?, size).create()?)
    }

    pub fn fill(&self, arena: &Arena) -> Result<()> {
        (0..self.count).try_for_each(|number| arena.put(key(number), &self.value))?;
        Ok(arena.flush()?)
    }

    /// Drops all the files from the page cache. None may be mapped.
    pub fn chill(&self) -> Result<()> {
        for folder in fs::read_dir(&self.root)? {
            for file in fs::read_dir(folder?.path())? {
                let file = File::open(file?.path())?;
                file.sync_all()?;
                // SAFETY: the call takes only numbers.
                unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
            }
        }
        Ok(())
    }

    /// Runs `side` with cold caches, and with the page cache and any arena limited to `memory`.
    pub fn confined<T>(&self, side: impl FnOnce() -> Result<T>) -> Result<T> {
        let why = "it needs a memory cgroup, which `cargo xtask peers` makes if it runs as root";
        let limit = std::env::var_os("PEERS_MEMORY_LIMIT").context(why)?;
        self.chill()?;
        let before = fs::read(&limit)?;
        fs::write(
            &limit,
            (self.memory + ALLOWANCE + 2 * self.count * size_of::<Key>()).to_string(),
        )?;
        let outcome = side();
        fs::write(limit, before)?;
        outcome
    }
}
