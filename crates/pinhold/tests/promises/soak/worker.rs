//! What the threads of one process do.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{panic, process, ptr, slice, thread};

use pinhold::arena::Attachment;
use pinhold::registrar::{Uring, UringKey};
use pinhold::{Arena, Buffer, Cache, Domain, Error, ErrorKind, Handle, Pool, Result};
use pinhold_loopback::{Loopback, RingLoopback};
use pinhold_testkit::{ForkedChild, PRIVATE, Random, exit_after, map};

use super::flaky::Flaky;

const THREADS: u64 = 64;

/// What all processes share.
pub struct Commons {
    pub arena: Arena,
    /// A pipe of exported handles, which never blocks.
    pub handles_in: File,
    pub handles_out: File,
}

/// Runs `work` in a forked child, which is killed if the calling thread ends first.
pub fn start_process(work: impl FnOnce()) -> ForkedChild {
    ForkedChild::fork().unwrap_or_else(|| {
        // SAFETY: the call takes only numbers.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        exit_after(work)
    })
}

/// A length from 8 bytes to 256 KiB, with each doubling as likely as any other.
fn length(random: &mut Random) -> usize {
    random.size(8, 256 << 10)
}

/// `len` bytes that repeat `stamp`, so that any reader can check them.
pub fn stamped(stamp: u64, len: usize) -> Vec<u8> {
    let mut bytes = stamp.to_le_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes
}

pub fn assert_whole(bytes: &[u8]) {
    assert!(bytes[8..] == bytes[..bytes.len() - 8], "two writers had the same bytes");
}

struct Worker<'a> {
    commons: &'a Commons,
    device: Mutex<RingLoopback>,
    pools: [Pool<Flaky>; 2],
    cache: Cache<Flaky>,
    attachment: Attachment<Flaky>,
    /// Buffers on their way to be dropped by another thread.
    parked: Mutex<Vec<Buffer<Flaky>>>,
}

impl Worker<'_> {
    /// The device must write and read the very pages that `bytes` has.
    fn through_device(&self, bytes: *mut [u8], key: &UringKey, random: &mut Random) {
        let fresh = stamped(random.bits(), bytes.len());
        // SAFETY: every caller owns the bytes, and has no other reference to them in use.
        unsafe {
            self.device.lock().unwrap().write(bytes.cast(), key, &fresh).unwrap();
            thread::yield_now();
            assert!(*bytes == *fresh, "the device wrote elsewhere, or another thread wrote here");
            (*bytes).copy_from_slice(&stamped(random.bits(), bytes.len()));
            let seen = self.device.lock().unwrap().read(bytes.cast(), bytes.len(), key).unwrap();
            assert!(*bytes == *seen, "the device read other pages");
        }
    }

    fn pool(&self, random: &mut Random) -> Result<()> {
        let (pool, len) = (&self.pools[random.below(2)], length(random));
        let mut buffer = match random.below(8) {
            0 => pool.try_get(len),
            1 => pool.get_timeout(len, Duration::from_millis(5)),
            _ => pool.get(len),
        }?;
        self.through_device(&raw mut buffer[..], buffer.key(), random);
        let mut parked = self.parked.lock().unwrap();
        parked.push(buffer);
        let (full, place) = (parked.len() > 4, random.below(parked.len()));
        full.then(|| parked.swap_remove(place)).inspect(|buffer| assert_whole(buffer));
        Ok(())
    }

    fn cached(&self, bytes: &mut [u8], random: &mut Random) -> Result<()> {
        for _ in 0..2 {
            let from = random.below(bytes.len());
            let mut sink = self.cache.get_mut(&mut bytes[from..])?;
            self.through_device(&raw mut sink[..], sink.key(), random);
        }
        Ok(())
    }

    fn heap(&self, random: &mut Random) -> Result<()> {
        self.cached(&mut vec![0; length(random)], random)
    }

    fn mapping(&self, random: &mut Random) -> Result<()> {
        let len = length(random);
        // SAFETY: the mapping is new, and is used only until it is unmapped.
        unsafe {
            let start = map(ptr::null_mut(), len, PRIVATE, -1).cast();
            let result = (0..2).try_for_each(|_| {
                libc::madvise(start, len, libc::MADV_DONTNEED);
                self.cached(slice::from_raw_parts_mut(start.cast(), len), random)
            });
            libc::munmap(start, len);
            result
        }
    }

    fn block(&self, random: &mut Random) -> Result<()> {
        let Commons { arena, handles_in, .. } = self.commons;
        let mut block = arena.alloc(length(random))?;
        let held = self.attachment.hold(&block)?;
        self.through_device(&raw mut block[..], held.key(), random);
        match random.below(3) {
            // If the pipe is full, the export times out.
            0 => drop((&*handles_in).write(&block.export().to_bytes())),
            1 => arena.publish([random.bits() as u8], block)?,
            _ => {}
        }
        Ok(())
    }

    fn others_bytes(&self, random: &mut Random) -> Result<()> {
        let Commons { arena, handles_out, .. } = self.commons;
        if let Some(view) = arena.get([random.bits() as u8])? {
            let before = view.to_vec();
            thread::yield_now();
            assert!(*view == *before, "a reader was disturbed");
            assert_whole(&view);
        }
        let mut wire = [0; 16];
        if (&*handles_out).read_exact(&mut wire).is_ok() {
            assert_whole(&arena.claim(Handle::from_bytes(wire))?);
        }
        Ok(())
    }

    fn disturb(&self, random: &mut Random) -> Result<()> {
        match random.below(8) {
            0 => {
                let mut child = start_process(|| {
                    assert_eq!(self.pools[0].get(100).unwrap_err().kind(), ErrorKind::Forked);
                    assert_eq!(self.cache.get(b"x").unwrap_err().kind(), ErrorKind::Forked);
                    self.others_bytes(random).unwrap_or_else(excuse);
                });
                child.join();
                Ok(())
            }
            1..4 => self.cache.flush(),
            _ => self.pools[random.below(2)].trim().map(drop),
        }
    }
}

/// A tight budget and a flaky registrar explain these errors, and nothing explains any other.
fn excuse(error: Error) {
    use ErrorKind::{Exhausted, StaleHandle, TimedOut, WouldBlock};
    let expected = matches!(error.kind(), Exhausted | StaleHandle | TimedOut | WouldBlock);
    assert!(expected || error.to_string().contains("on purpose"), "{error:?}");
}

/// Builds a domain, works in it for `length`, and checks that it ends with nothing pinned.
pub fn round(commons: &Commons, seed: u64, length: Duration) {
    let device = RingLoopback::new().unwrap();
    let registrar = Flaky(Uring::new(&device, 0..96).unwrap(), Mutex::new(Random(seed)));
    let domain = Domain::builder(registrar).budget(2 << 20).build().unwrap();
    let worker = Worker {
        commons,
        device: Mutex::new(device),
        pools: [0, 256 << 10].map(|bytes| Pool::builder(&domain).reserve(bytes).build().unwrap()),
        cache: Cache::builder(&domain).max_regions(32).build().unwrap(),
        attachment: commons.arena.attach(&domain).unwrap(),
        parked: Mutex::default(),
    };
    let jobs = [Worker::pool, Worker::heap, Worker::mapping, Worker::block, Worker::others_bytes];
    let (start, done) = (Instant::now(), jobs.map(|_| AtomicU64::new(0)));
    // However slow the machine, a round goes on until every job has succeeded.
    let is_over = || start.elapsed() > length && done.iter().all(|count| count.load(Relaxed) > 0);
    let work = |mut random: Random| {
        while !is_over() {
            let job = random.below(jobs.len());
            let result = match random.below(50) {
                0 => worker.disturb(&mut random),
                _ => jobs[job](&worker, &mut random).map(|()| _ = done[job].fetch_add(1, Relaxed)),
            };
            result.unwrap_or_else(|error| {
                excuse(error);
                thread::sleep(Duration::from_millis(1));
            });
        }
    };
    thread::scope(|scope| {
        for index in 0..THREADS {
            let random = Random(Random(seed).bits() ^ index);
            // A failure must end the process before the kill that would hide it.
            let work = panic::AssertUnwindSafe(|| work(random));
            scope.spawn(|| panic::catch_unwind(work).unwrap_or_else(|_| process::exit(1)));
        }
    });
    drop(worker);
    let stats = domain.stats();
    assert_eq!((domain.budget().available(), stats.regions()), (2 << 20, 0), "{stats:?}");
    println!("{done:?} jobs of each kind, {} registrations", stats.registrations());
}
