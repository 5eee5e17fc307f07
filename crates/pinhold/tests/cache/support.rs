//! Memory of each kind, and caches on fake and real devices.

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, slice};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
use pinhold::registrar::{Uring, Verbs};
use pinhold::{Cache, Domain, Registrar, TrackedRange};
use pinhold_loopback::{Loopback, RingLoopback, VerbsLoopback};
use pinhold_testkit::{Fake, skip};
pub use pinhold_testkit::{PRIVATE, eventually, map, page};

/// Mapped pages, which no allocator knows of.
pub struct Pages {
    tracked: Option<TrackedRange>,
    pub start: *mut u8,
    len: usize,
}

// SAFETY: `Pages` owns its bytes, as a box does.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn with(count: usize, flags: libc::c_int, fd: libc::c_int) -> Self {
        let len = count * page();
        // SAFETY: no test passes `MAP_FIXED` here.
        Self { tracked: None, start: unsafe { map(ptr::null_mut(), len, flags, fd) }, len }
    }

    pub fn untracked(count: usize) -> Self {
        Self::with(count, PRIVATE | libc::MAP_NORESERVE, -1)
    }

    pub fn tracked(count: usize) -> Self {
        let mut pages = Self::untracked(count);
        pages.track();
        pages
    }

    /// Tracks the pages with a new `TrackedRange`, after dropping any earlier one.
    pub fn track(&mut self) {
        self.tracked = None;
        // SAFETY: `drop` ends the tracking before it unmaps.
        self.tracked = Some(
            unsafe { TrackedRange::new(NonNull::new(self.start).unwrap(), self.len) }.unwrap(),
        );
    }

    pub fn pages(&self, numbers: Range<usize>) -> &[u8] {
        &self[numbers.start * page()..numbers.end * page()]
    }

    pub fn page(&self, number: usize) -> &[u8] {
        self.pages(number..number + 1)
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are mapped, and ours.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pages are mapped, and ours.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.tracked = None;
        // SAFETY: the pages are ours.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

pub fn fake_cache() -> (Fake, Cache<Fake>) {
    fake_cache_of(usize::MAX)
}

pub fn fake_cache_of(max_regions: usize) -> (Fake, Cache<Fake>) {
    let fake = Fake::new();
    let cache = Cache::builder(&fake.domain(1 << 40)).max_regions(max_regions).build().unwrap();
    (fake, cache)
}

/// The number of the registration that serves `bytes`.
pub fn key_id(cache: &Cache<Fake>, bytes: &[u8]) -> u64 {
    let source = cache.get(bytes).unwrap();
    assert!(source.key().covers(bytes));
    source.key().id
}

/// Whether this machine can watch memory. If not, this reports the test as skipped.
pub fn can_watch() -> bool {
    let (_, cache) = fake_cache();
    // The page stays mapped, because requests go uncached until the monitor has read an unmap.
    cache.get(&ManuallyDrop::new(Pages::untracked(1))).unwrap();
    let can = cache.stats().uncached_no_userfaultfd() == 0;
    if !can {
        skip("no userfaultfd");
    }
    can
}

/// The numbers of this process's userfaultfds.
pub fn userfaultfds() -> Vec<RawFd> {
    let number = |entry: fs::DirEntry| {
        let is_one = fs::read_link(entry.path()).ok()?.to_str()?.contains("userfaultfd");
        entry.file_name().to_str()?.parse().ok().filter(|_| is_one)
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(number).collect()
}

/// Opens a userfaultfd of the test's own, which asks for no events.
pub fn open_userfaultfd() -> RawFd {
    let mut api = [0xAA, 0, 0u64];
    // SAFETY: the argument has the layout of `uffdio_api`.
    unsafe {
        let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_NONBLOCK | 1) as RawFd;
        assert_eq!(libc::ioctl(fd, libc::_IOWR::<[u64; 3]>(0xAA, 0x3F), &raw mut api), 0);
        fd
    }
}

/// Makes the kernel answer that request with that error. The process must be a child or alone.
pub fn answer_ioctl(request: libc::Ioctl, errno: libc::c_int) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let mut steps = [
        load(mem::offset_of!(libc::seccomp_data, nr)),
        step(BPF_JMP | BPF_JEQ, libc::SYS_ioctl as u32, 3),
        load(mem::offset_of!(libc::seccomp_data, args) + 8),
        step(BPF_JMP | BPF_JEQ, request as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    pinhold_testkit::install_filter(&mut steps);
}

/// Fills `bytes` with copies of an 8-byte stamp that no earlier call has used.
pub fn fill_fresh(bytes: &mut [u8]) {
    static CALLS: AtomicU64 = AtomicU64::new(1);
    let stamp = CALLS.fetch_add(1, Relaxed).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes();
    bytes.copy_from_slice(&stamp.repeat(bytes.len().div_ceil(8))[..bytes.len()]);
}

/// A cache on a real device.
pub struct Rig<R: Registrar> {
    pub cache: Cache<R>,
    pub domain: Domain<R>,
    pub device: Box<dyn Loopback<Key = R::Key>>,
}

impl Rig<Uring> {
    pub fn ring() -> Option<Self> {
        let device = RingLoopback::new().map_err(|e| skip(&format!("no io_uring: {e}"))).ok()?;
        Some(Self::new(Uring::new(&device, 0..1024).unwrap(), device))
    }
}

impl Rig<Verbs> {
    pub fn verbs() -> Option<Self> {
        let verbs = Verbs::open_first().unwrap();
        Some(Self::new(verbs.clone(), VerbsLoopback::new(&verbs).unwrap()))
    }
}

impl<R: Registrar> Rig<R> {
    pub fn new(registrar: R, device: impl Loopback<Key = R::Key> + 'static) -> Self {
        // Small, because io_uring counts an ordinary user's memlock limit across processes.
        let domain = Domain::builder(registrar).budget(2 << 20).build().unwrap();
        Self { cache: Cache::builder(&domain).build().unwrap(), domain, device: Box::new(device) }
    }

    /// Stores new bytes, and returns whether the device sees them through the cache's key.
    pub fn device_sees(&mut self, bytes: &mut [u8]) -> bool {
        fill_fresh(bytes);
        let source = self.cache.get(bytes).unwrap();
        self.device.read(source.as_ptr(), source.len(), source.key()).unwrap() == *source
    }

    /// Asserts that the device reads and writes the very pages that `bytes` has now.
    #[track_caller]
    pub fn assert_current(&mut self, bytes: &mut [u8], after: &str) {
        assert!(self.device_sees(bytes), "the device read old pages after {after}");
        // A `Vec` of this size would disturb the allocator's reuse of addresses.
        let mut pages = Pages::untracked(bytes.len().div_ceil(page()));
        let fresh = &mut pages[..bytes.len()];
        fill_fresh(fresh);
        let mut sink = self.cache.get_mut(bytes).unwrap();
        // SAFETY: the sink has the bytes to itself, and no reference to them is alive.
        unsafe { self.device.write(sink.as_mut_ptr(), sink.key(), fresh) }.unwrap();
        assert!(*sink == *fresh, "the device wrote to old pages after {after}");
    }
}
