//! Memory to register, and safe ways to call a registrar on it.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::{io, iter, process, slice};

use pinhold::registrar::Verbs;
use pinhold::{Access, Registrar};
use pinhold_loopback::Loopback;
use pinhold_testkit::{Mappings, PRIVATE, Random, map};
pub use pinhold_testkit::{assert_says, in_child, page, restrict_memlock, without_forks};

/// The range of offsets that these pages cover.
pub fn pages(numbers: Range<usize>) -> Range<usize> {
    numbers.start * page()..numbers.end * page()
}

/// Private pages that stay mapped until the process ends, so that a key may outlive anything.
pub struct Memory {
    start: NonNull<u8>,
    count: usize,
}

// SAFETY: `Memory` is only an address range, and tests give each thread bytes of its own.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(count: usize) -> Self {
        // With a spare page at each end, no other test's memory fits in a hole of two pages.
        let wide = map_small_pages(ptr::null_mut(), (count + 2) * page(), 0);
        // SAFETY: the address is inside the mapping.
        Self { start: unsafe { wide.add(page()) }, count }
    }

    pub fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.count * page());
        // SAFETY: the address is inside the mapping.
        unsafe { self.start.add(offset) }
    }

    pub fn replace(&self, bytes: Range<usize>) {
        map_small_pages(self.at(bytes.start).as_ptr(), bytes.len(), libc::MAP_FIXED);
    }

    /// Unmaps the bytes. Another thread may map the hole at once, unless this runs [`in_child`].
    pub fn unmap(&self, bytes: Range<usize>) {
        // SAFETY: the range is ours, and nothing refers to it.
        assert_eq!(unsafe { libc::munmap(self.at(bytes.start).as_ptr().cast(), bytes.len()) }, 0);
    }

    pub fn make_read_only(&self) {
        let (start, len) = (self.start.as_ptr().cast(), self.count * page());
        // SAFETY: the range is ours, and nothing refers to it.
        assert_eq!(unsafe { libc::mprotect(start, len, libc::PROT_READ) }, 0);
    }

    /// The numbers of the pages that the kernel says are locked.
    pub fn locked_pages(&self) -> Vec<usize> {
        let mappings = Mappings::detailed();
        let locked = Vec::from_iter(mappings.iter().filter(|mapping| mapping.has_flag("lo")));
        let is_locked = |&number: &usize| {
            let address = self.at(number * page()).addr().get();
            locked.iter().any(|mapping| mapping.range.contains(&address))
        };
        (0..self.count).filter(is_locked).collect()
    }

    pub fn register<'r, R: Registrar>(
        &self,
        registrar: &'r R,
        bytes: Range<usize>,
        access: Access,
    ) -> io::Result<Region<'r, R>> {
        let (start, len) = (self.at(bytes.start), bytes.len());
        // SAFETY: nothing refers to the bytes, so a device may do anything with them.
        let key = unsafe { registrar.register(start, len, access) }?;
        Ok(Region { registrar, start, len, key })
    }

    /// Registers for local writes, which must succeed.
    pub fn pin<'r, R: Registrar>(&self, registrar: &'r R, bytes: Range<usize>) -> Region<'r, R> {
        self.register(registrar, bytes, Access::LOCAL_WRITE).unwrap()
    }

    /// Tries to register for local writes, which must fail.
    pub fn refusal(&self, registrar: &impl Registrar, bytes: Range<usize>) -> io::Error {
        self.register(registrar, bytes, Access::LOCAL_WRITE).err().expect("it is refused")
    }
}

fn map_small_pages(at: *mut u8, len: usize, flags: libc::c_int) -> NonNull<u8> {
    // SAFETY: the range is new or ours, and nothing refers to it.
    unsafe {
        let start = map(at, len, flags | PRIVATE | libc::MAP_NORESERVE, -1);
        libc::madvise(start.cast(), len, libc::MADV_NOHUGEPAGE);
        NonNull::new(start).unwrap()
    }
}

pub struct Region<'r, R: Registrar> {
    registrar: &'r R,
    pub start: NonNull<u8>,
    pub len: usize,
    pub key: R::Key,
}

/// Random bytes that no other call returns, in this process or another.
fn fresh_bytes(len: usize) -> Vec<u8> {
    let mut random = Random(RandomState::new().hash_one(process::id()));
    iter::repeat_with(|| random.bits() as u8).take(len).collect()
}

impl<R: Registrar> Region<'_, R> {
    /// Stores new bytes all over the region, and returns them.
    pub fn fill(&self) -> Vec<u8> {
        let bytes = fresh_bytes(self.len);
        // SAFETY: the region is mapped, and nothing refers to it.
        unsafe { self.start.as_ptr().copy_from(bytes.as_ptr(), self.len) };
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the region is mapped, and no I/O is in flight.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }.to_vec()
    }

    pub fn seen_by(&self, device: &mut dyn Loopback<Key = R::Key>) -> Vec<u8> {
        device.read(self.start.as_ptr(), self.len, &self.key).unwrap()
    }

    /// Asserts that `device` reads and writes the very bytes that are mapped here now.
    pub fn assert_reached_by(&self, device: &mut dyn Loopback<Key = R::Key>) {
        assert!(self.fill() == self.seen_by(device), "the device sees other bytes");
        let bytes = fresh_bytes(self.len);
        // SAFETY: nothing refers to the region.
        unsafe { device.write(self.start.as_ptr(), &self.key, &bytes) }.unwrap();
        assert!(self.bytes() == bytes, "the device wrote somewhere else");
    }

    pub fn try_end(self) -> io::Result<()> {
        // SAFETY: the key came from this registrar, for this range.
        unsafe { self.registrar.deregister(self.start, self.len, self.key) }
    }

    pub fn end(self) {
        self.try_end().unwrap();
    }
}

/// Opens the first device. libibverbs locks its list of devices, so no test may fork meanwhile.
pub fn open_verbs() -> Verbs {
    without_forks(Verbs::open_first).unwrap()
}
