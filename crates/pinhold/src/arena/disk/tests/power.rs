//! The power is cut before each change to the files. Whatever was not synced is then kept or lost at
//! random: each sector, each file's length, and each name in the folder.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::super::files::FileStep;
use super::super::files::watch::WATCHER;
use super::{assert_lasts, contents, files_in, new_folder, on, put, write_all};
use crate::arena::WhenFull;
use crate::testkit::Random;

const SECTOR: usize = 512;
const KEYS: usize = 24;

type Image = BTreeMap<String, Vec<u8>>;

/// What the device is sure to have.
#[derive(Default)]
struct Device {
    bytes: Image,
    names: Vec<String>,
}

impl Device {
    fn sync(&mut self, folder: &Path, file: &File) {
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
        if path == folder {
            self.names = files_in(folder).into_keys().collect();
        } else if path.parent() == Some(folder) {
            self.bytes.insert(
                path.file_name().unwrap().to_str().unwrap().into(),
                fs::read(path).unwrap(),
            );
        }
    }

    /// One of the folders that a power cut could leave.
    fn after_cut(&self, cached: &Image, random: &mut Random) -> Image {
        // Some cuts lose nearly everything, and some nearly nothing.
        let odds = [0, 1, 8, 15, 16][random.below(5)];
        let (mut image, none) = (Image::new(), Vec::new());
        for name in cached.keys().chain(self.names.iter().filter(|it| !cached.contains_key(*it))) {
            let is_new_folder = random.below(2) == 0;
            if !(if is_new_folder { cached.contains_key(name) } else { self.names.contains(name) })
            {
                continue;
            }
            let old = self.bytes.get(name).unwrap_or(&none);
            let new = cached.get(name).unwrap_or(&none);
            let len = match random.below(3) {
                0 => old.len(),
                1 if new.len() > old.len() => old.len() + random.below(new.len() - old.len()),
                _ => new.len(),
            };
            let mut bytes = old.clone();
            bytes.resize(len, 0);
            for (to, from) in bytes.chunks_mut(SECTOR).zip(new.chunks(SECTOR)) {
                let len = to.len().min(from.len());
                if random.below(16) < odds {
                    to[..len].copy_from_slice(&from[..len]);
                }
            }
            image.insert(name.clone(), bytes);
        }
        image
    }
}

struct Bench {
    folder: PathBuf,
    device: Device,
    random: Random,
    /// For each key, what it had at the last flush, and all that it may have had since.
    allowed: [Vec<Option<(u8, usize)>>; KEYS],
    cuts: usize,
}

impl Bench {
    fn cut(&mut self) {
        let copy = new_folder();
        let image = self.device.after_cut(&files_in(&self.folder), &mut self.random);
        write_all(copy.path(), &image);
        let arena = on(copy.path(), WhenFull::Refuse).create().unwrap();
        let found = contents(&arena);
        for (key, allowed) in (0..).zip(&self.allowed) {
            let found = found.get(&key).copied();
            assert!(
                allowed.contains(&found),
                "at cut {}, {key} is {found:?}, not {allowed:?}",
                self.cuts
            );
        }
        assert_lasts(arena, copy.path());
        self.cuts += 1;
    }
}

/// Works until there have been `cuts`, one before about each `stride` steps.
fn cut_while_working(seed: u64, when_full: WhenFull, longest: usize, stride: usize, cuts: usize) {
    let (folder, mut random) = (new_folder(), Random(seed));
    let bench = Rc::new(RefCell::new(Bench {
        folder: folder.path().into(),
        device: Device::default(),
        random: Random(!seed),
        allowed: std::array::from_fn(|_| vec![None]),
        cuts: 0,
    }));
    let watched = bench.clone();
    WATCHER.set(Some(Box::new(move |step| {
        let bench = &mut *watched.borrow_mut();
        if bench.random.below(stride) == 0 {
            // The check has steps of its own, so it runs on a thread that is not watched.
            std::thread::scope(|scope| scope.spawn(|| bench.cut()).join().unwrap());
        }
        if let FileStep::Sync(file) = step {
            bench.device.sync(&bench.folder, file);
        }
        Ok(())
    })));
    let builder = on(folder.path(), when_full).size(2 << 20);
    let (mut arena, mut written) = (builder.create().unwrap(), 0);
    for version in (0..=u8::MAX).cycle().take_while(|_| bench.borrow().cuts < cuts) {
        let (key, len) = (random.below(KEYS), 2 * random.size(1, longest / 2));
        let allow = |value| bench.borrow_mut().allowed[key].push(value);
        match random.below(24) {
            0 | 1 => {
                arena.flush().unwrap();
                let found = contents(&arena);
                let evictable = (when_full == WhenFull::Evict).then_some(None);
                let flushed = |key| [found.get(&(key as u8)).copied()].into_iter().chain(evictable);
                bench.borrow_mut().allowed = std::array::from_fn(|key| flushed(key).collect());
            }
            2 => arena.compact().unwrap(),
            3 if random.below(3) == 0 => {
                written += arena.disk_stats().unwrap().written_bytes();
                drop(arena);
                arena = builder.create().unwrap();
            }
            3..8 => {
                allow(None);
                arena.remove_key([key as u8]).unwrap();
            }
            _ => {
                allow(Some((version, len)));
                put(&arena, key as u8, version, len).unwrap();
            }
        }
    }
    WATCHER.set(None);
    assert!(written + arena.disk_stats().unwrap().written_bytes() > 3 << 16, "few segments");
}

#[test]
fn what_was_flushed_outlasts_a_cut_at_any_step() {
    // A fork by another test would keep a folder's lock.
    crate::testkit::alone(|| cut_while_working(1, WhenFull::Refuse, 30_000, 1, 400));
}

#[test]
fn the_same_holds_while_the_disk_compacts_and_evicts() {
    crate::testkit::alone(|| cut_while_working(2, WhenFull::Evict, 400_000, 7, 150));
}
