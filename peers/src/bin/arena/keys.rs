//! Getting values by key, in a shuffled order, from an arena and from LMDB.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use peers::{Shim, Side, each, opaque};
use pinhold::Arena;

use crate::sizes::Random;

const KEY_LEN: usize = 14;
type Key = [u8; KEY_LEN];
type Prepare =
    unsafe extern "C" fn(*const c_char, *const Key, *const Key, usize, usize, *const u8, usize);

pub struct Dataset {
    /// In the order of the gets.
    keys: Vec<Key>,
    value: Vec<u8>,
}

impl Dataset {
    pub fn new(count: usize, len: usize) -> Self {
        let key = |number| format!("sample/{number:07}").as_bytes().try_into().expect("it fits");
        let (mut keys, mut random): (Vec<Key>, _) = ((0..count).map(key).collect(), Random::new());
        (1..count).for_each(|index| keys.swap(index, random.below(index + 1)));
        Self { keys, value: vec![7; len] }
    }

    /// The order of loading. It fills LMDB's pages, and the gets do not walk through memory.
    fn sorted_keys(&self) -> Vec<Key> {
        let mut keys = self.keys.clone();
        keys.sort_unstable();
        keys
    }

    pub fn in_arena(&self) -> Result<Arena> {
        let arena = crate::arena()?;
        self.sorted_keys().iter().try_for_each(|key| arena.put(key, &self.value))?;
        Ok(arena)
    }

    pub fn gets<'a>(&'a self, arena: &'a Arena, processes: usize) -> Side<'a> {
        Side::new(
            if processes == 1 { "one process" } else { "two processes" },
            processes,
            move |worker| {
                // Each starts elsewhere, so that none finds what another has just brought into cache.
                let mut keys =
                    self.keys.iter().cycle().skip((processes + worker) * self.keys.len() / 3);
                let mut get = move || {
                    let view =
                        arena.get(keys.next().expect("it is a cycle")).expect("it can be read");
                    opaque(view.expect("it is there").as_ptr().addr());
                };
                // Takes the page faults out of the timing.
                self.keys.iter().for_each(|_| get());
                each(get)
            },
        )
    }

    pub fn lmdb_gets(&self) -> Result<Side<'_>> {
        let fix = "apt-get install liblmdb-dev";
        let shim = Shim::load("lmdb.c", include_str!("lmdb.c"), &["-llmdb".as_ref()], fix)?;
        // Its files are removed at once, and stay mapped.
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let path = CString::new(folder.path().as_os_str().as_bytes())?;
        let (Self { keys, value }, sorted) = (self, self.sorted_keys());
        // SAFETY: those are their signatures in the shim, and the side borrows the keys.
        let get = unsafe {
            let prepare: Prepare = shim.function("prepare")?;
            let (path, sorted, count) = (path.as_ptr(), sorted.as_ptr(), keys.len());
            prepare(path, keys.as_ptr(), sorted, KEY_LEN, count, value.as_ptr(), value.len());
            shim.function::<extern "C" fn(usize) -> usize>("get")?
        };
        get(keys.len());
        Ok(Side::one("LMDB", move || move |count| get(count)))
    }
}
