//! What the tests of this folder share.

use std::pin::Pin;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{iter, thread};

use pinhold::registrar::{Limits, Uring};
use pinhold::{Access, Buffer, Domain, Hold, Pool, PoolBuilder, Registrar, Result};
use pinhold_loopback::{Loopback, RingLoopback};
use pinhold_testkit::{Call, Fake, PRIVATE, map, skip};
pub use pinhold_testkit::{KIB, MIB, assert_fails, logged};

/// A multiple of every page size. It is also a default class whose first slab is one buffer.
pub const UNIT: usize = 64 * KIB;
/// A timeout that a correct run never reaches.
pub const LONG: Duration = Duration::from_secs(60);

/// A domain on a [`Fake`].
pub struct Rig {
    pub fake: Fake,
    pub domain: Domain<Fake>,
}

impl Rig {
    pub fn new(budget: usize) -> Self {
        Self::with_limits(budget, Limits::default())
    }

    pub fn with_limits(budget: usize, limits: Limits) -> Self {
        let fake = Fake::with_limits(limits);
        Self { domain: fake.domain(budget), fake }
    }

    /// A builder for a pool on node 0, so that counts do not depend on where a thread runs.
    pub fn builder(&self) -> PoolBuilder<Fake> {
        Pool::builder(&self.domain).node(0)
    }

    pub fn pool(&self) -> Pool<Fake> {
        self.builder().build().unwrap()
    }

    pub fn pinned(&self) -> usize {
        self.domain.budget().pinned()
    }

    /// Asserts that nothing is registered, charged or reserved.
    #[track_caller]
    pub fn assert_empty(&self) {
        let (budget, stats) = (self.domain.budget(), self.domain.stats());
        assert_eq!(self.fake.live(), []);
        assert_eq!((budget.pinned(), budget.available()), (0, budget.limit()));
        assert_eq!((stats.regions(), stats.pinned_bytes()), (0, 0));
    }

    pub fn stall_deregistration(&self) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
        self.stall(|call| matches!(call, Call::Deregister(_)))
    }

    /// Blocks the registrar's calls for which `picks` is true. The receiver gets a message when
    /// such a call begins. Dropping the sender lets that call, and all later ones, go on.
    pub fn stall(&self, picks: fn(&Call) -> bool) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
        let ((begun, hear), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
        let resumed = Mutex::new(resumed);
        self.fake.on_call(move |call| {
            if picks(&call) {
                let _ = begun.send(());
                let _ = resumed.lock().unwrap().recv();
            }
            Ok(())
        });
        (hear, resume)
    }
}

#[track_caller]
pub fn take<R: Registrar>(pool: &Pool<R>, count: usize, len: usize) -> Vec<Buffer<R>> {
    (0..count).map(|_| pool.get(len).unwrap()).collect()
}

/// Gets buffers until the pool refuses.
pub fn take_all<R: Registrar>(pool: &Pool<R>, len: usize) -> Vec<Buffer<R>> {
    iter::from_fn(|| pool.get(len).ok()).collect()
}

pub fn find<R: Registrar>(domain: &Domain<R>, bytes: &[u8]) -> Option<Hold<R>> {
    domain.lookup(bytes.as_ptr(), bytes.len(), Access::LOCAL_WRITE).unwrap()
}

pub fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Maps pages that stay mapped until the process ends.
pub fn map_for_good(len: usize, flags: libc::c_int, file: libc::c_int) -> NonNull<u8> {
    // SAFETY: no test passes `MAP_FIXED` here.
    NonNull::new(unsafe { map(ptr::null_mut(), len, flags, file) }).unwrap()
}

pub fn private_pages(len: usize) -> &'static mut [u8] {
    // SAFETY: the pages are new, and are never unmapped.
    unsafe { NonNull::slice_from_raw_parts(map_for_good(len, PRIVATE, -1), len).as_mut() }
}

/// A ring with these settings, or `None` after saying that the test is skipped.
pub fn ring_with(settings: impl FnOnce(&mut io_uring::Builder)) -> Option<RingLoopback> {
    let mut builder = io_uring::IoUring::builder();
    settings(&mut builder);
    let ring = builder.build(8).and_then(RingLoopback::on);
    ring.map_err(|error| skip(&format!("no io_uring: {error}"))).ok()
}

/// A domain of `budget` on that many slots of a new ring.
pub fn ring_domain(slots: u16, budget: usize) -> Option<(RingLoopback, Domain<Uring>)> {
    let ring = ring_with(|_| ())?;
    let domain = Domain::builder(Uring::new(&ring, 0..slots).unwrap()).budget(budget).build();
    Some((ring, domain.unwrap()))
}

/// Asserts that `device` reads and writes these very bytes through `key`.
#[track_caller]
pub fn assert_reaches<L: Loopback>(device: &mut L, bytes: &mut [u8], key: &L::Key) {
    let old = bytes[0];
    let pattern = |step: u8| (0..).map(move |at: usize| (at % 251) as u8 ^ old.wrapping_add(step));
    bytes.iter_mut().zip(pattern(1)).for_each(|(byte, new)| *byte = new);
    assert!(device.read(bytes.as_ptr(), bytes.len(), key).unwrap() == bytes, "read other bytes");
    let written: Vec<u8> = pattern(2).take(bytes.len()).collect();
    // SAFETY: the bytes are borrowed for writing.
    unsafe { device.write(bytes.as_mut_ptr(), key, &written) }.unwrap();
    assert!(written == bytes, "the device wrote elsewhere");
}

/// Like [`assert_reaches`], with the key that a lookup gives, which must be the buffer's own.
#[track_caller]
pub fn assert_reaches_buffer<R: Registrar>(
    device: &mut impl Loopback<Key = R::Key>,
    domain: &Domain<R>,
    buffer: &mut Buffer<R>,
) {
    let hold = find(domain, buffer).unwrap();
    assert!(ptr::eq(hold.key(), buffer.key()));
    assert_reaches(device, buffer, hold.key());
}

struct Calls<F>(F);

impl<F: Fn()> Wake for Calls<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

pub fn waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(Calls(on_wake)).into()
}

/// A `get_async` that the test polls by hand, so that it sees each wake-up.
pub struct Request {
    future: Pin<Box<dyn Future<Output = Result<Buffer<Fake>>> + Send>>,
    woken: Arc<AtomicBool>,
}

impl Request {
    pub fn new(pool: &Pool<Fake>, len: usize) -> Self {
        let pool = pool.clone();
        Self { future: Box::pin(async move { pool.get_async(len).await }), woken: Arc::default() }
    }

    /// A request whose first poll has left it waiting.
    #[track_caller]
    pub fn waiting(pool: &Pool<Fake>, len: usize) -> Self {
        let mut request = Self::new(pool, len);
        assert!(request.poll().is_pending(), "the request did not have to wait");
        request.assert_waits();
        request
    }

    pub fn poll_with(&mut self, waker: &Waker) -> Poll<Result<Buffer<Fake>>> {
        self.future.as_mut().poll(&mut Context::from_waker(waker))
    }

    pub fn poll(&mut self) -> Poll<Result<Buffer<Fake>>> {
        let woken = self.woken.clone();
        self.poll_with(&waker(move || woken.store(true, SeqCst)))
    }

    pub fn was_woken(&self) -> bool {
        self.woken.load(SeqCst)
    }

    /// Polls as a runtime would: only when woken. A request that keeps waking itself fails.
    #[track_caller]
    pub fn run(&mut self) -> Option<Result<Buffer<Fake>>> {
        for _ in 0..5 {
            if !self.woken.swap(false, SeqCst) {
                return None;
            }
            if let Poll::Ready(result) = self.poll() {
                return Some(result);
            }
        }
        panic!("the request spins");
    }

    #[track_caller]
    pub fn assert_waits(&mut self) {
        let outcome = self.run();
        assert!(outcome.is_none(), "the request ended with {outcome:?}");
    }

    #[track_caller]
    pub fn outcome(&mut self) -> Result<Buffer<Fake>> {
        self.run().expect("the request still waits")
    }
}
