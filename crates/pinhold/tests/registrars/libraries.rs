//! The registrars on libfabric and on UCX, and the devices that take their keys.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pinhold::registrar::{Fabric, FabricKey, Limits, Ucx, UcxKey};
use pinhold::{Access, Registrar};
use pinhold_loopback::Loopback;
use pinhold_testkit::{Loop, LoopRemote};

use crate::rigs::Rig;
use crate::support::Memory;

pub const OPEN_TO_PEERS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// What differs between the two libraries.
pub trait Library: Registrar + Clone + std::fmt::Debug {
    const NAME: &str;
    /// A part of the advice on turning the library's cache off.
    const FIX: &str;

    fn adopt(ends: &Arc<Loop>, accepts_cache: bool) -> pinhold::Result<Self>;
    fn is_cached(&self) -> bool;
    fn handle(key: &Self::Key) -> *mut c_void;
    /// What a peer is told: an address and the bytes of a key.
    fn offer(key: &Self::Key, start: *const u8) -> Offer;
    /// The key that the registrar makes for a region of the program's own.
    fn rewrap(&self, key: &Self::Key, start: *const u8) -> Self::Key;
}

/// The words keep libfabric's key aligned.
pub struct Offer(u64, Vec<u64>);

impl Library for Fabric {
    const NAME: &str = "fabric";
    const FIX: &str = "FI_MR_CACHE_MAX_COUNT=0";

    fn adopt(ends: &Arc<Loop>, accepts_cache: bool) -> pinhold::Result<Self> {
        let adopt = if accepts_cache { Self::from_cached_domain } else { Self::from_domain };
        let [domain, info] = ends.objects();
        // SAFETY: the loop keeps its domain open.
        unsafe { adopt(domain, info, ends.clone()) }
    }

    fn is_cached(&self) -> bool {
        self.has_own_cache()
    }

    fn handle(key: &FabricKey) -> *mut c_void {
        key.desc()
    }

    fn offer(key: &FabricKey, start: *const u8) -> Offer {
        Offer(key.remote_address(start), vec![key.key()])
    }

    fn rewrap(&self, key: &FabricKey, start: *const u8) -> FabricKey {
        // SAFETY: the test keeps the region open.
        unsafe { self.key_of(key.mr(), start) }.unwrap()
    }
}

impl Library for Ucx {
    const NAME: &str = "ucx";
    const FIX: &str = "UCX_RCACHE_ENABLE=n";

    fn adopt(ends: &Arc<Loop>, accepts_cache: bool) -> pinhold::Result<Self> {
        let adopt = if accepts_cache { Self::from_cached_context } else { Self::from_context };
        // SAFETY: the loop keeps its context alive.
        unsafe { adopt(ends.objects()[0], ends.clone()) }
    }

    fn is_cached(&self) -> bool {
        self.has_own_cache()
    }

    fn handle(key: &UcxKey) -> *mut c_void {
        key.memh()
    }

    fn offer(key: &UcxKey, start: *const u8) -> Offer {
        let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &it| word << 8 | u64::from(it));
        Offer(start.addr() as u64, key.packed_rkey().chunks(8).map(word).collect())
    }

    fn rewrap(&self, key: &UcxKey, _: *const u8) -> UcxKey {
        // SAFETY: the test keeps the memory mapped.
        unsafe { self.key_of(key.memh(), OPEN_TO_PEERS) }.unwrap()
    }
}

/// A loop, with a buffer for the far end of each transfer.
pub struct Device<R: Library> {
    pub ends: Arc<Loop>,
    pub registrar: R,
    far: NonNull<u8>,
    /// `None` only in `drop`.
    far_key: Option<R::Key>,
    /// Whether a key is used as a peer uses it, and not for the local side of a transfer.
    is_peer: bool,
}

// SAFETY: the far buffer is this device's alone.
unsafe impl<R: Library> Send for Device<R> {}

const FAR_LEN: usize = 256 << 10;

impl<R: Library> Device<R> {
    pub fn open(flags: u32) -> Option<Self> {
        let ends = Arc::new(Loop::open(R::NAME, flags)?);
        let registrar = R::adopt(&ends, flags & Loop::CACHED != 0).unwrap();
        Some(Self::on(ends, registrar))
    }

    fn on(ends: Arc<Loop>, registrar: R) -> Self {
        let far = Memory::new(FAR_LEN / crate::support::page()).at(0);
        // SAFETY: the memory stays mapped, and nothing refers to it.
        let far_key = Some(unsafe { registrar.register(far, FAR_LEN, OPEN_TO_PEERS) }.unwrap());
        Self { ends, registrar, far, far_key, is_peer: false }
    }

    fn far(&self, len: usize) -> (*mut [u8], &R::Key) {
        assert!(len <= FAR_LEN);
        (ptr::slice_from_raw_parts_mut(self.far.as_ptr(), len), self.far_key.as_ref().unwrap())
    }

    /// Moves `len` bytes between the far buffer and what was offered.
    pub fn as_peer(&mut self, writes: bool, len: usize, offer: &Offer) -> io::Result<()> {
        let (far, key) = self.far(len);
        self.transfer(writes, (far, R::handle(key)), offer)
    }

    fn transfer(
        &self,
        writes: bool,
        local: (*mut [u8], *mut c_void),
        to: &Offer,
    ) -> io::Result<()> {
        let remote = LoopRemote { address: to.0, key: to.1.as_ptr().cast() };
        // SAFETY: only this device uses the loop, and nothing refers to the tests' memory.
        unsafe { self.ends.transfer(writes, local, remote) }
    }

    fn exchange(&mut self, to_far: bool, near: *mut [u8], key: &R::Key) -> io::Result<()> {
        if self.is_peer {
            return self.as_peer(!to_far, near.len(), &R::offer(key, near.cast()));
        }
        let (far, far_key) = self.far(near.len());
        self.transfer(to_far, (near, R::handle(key)), &R::offer(far_key, far.cast()))
    }
}

impl<R: Library> Loopback for Device<R> {
    type Key = R::Key;

    fn read_into(&mut self, start: *const u8, key: &R::Key, bytes: &mut [u8]) -> io::Result<()> {
        self.exchange(true, ptr::slice_from_raw_parts_mut(start.cast_mut(), bytes.len()), key)?;
        // SAFETY: the transfer is over.
        bytes.copy_from_slice(unsafe { &*self.far(bytes.len()).0 });
        Ok(())
    }

    unsafe fn write(&mut self, start: *mut u8, key: &R::Key, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: no transfer is under way.
        unsafe { &mut *self.far(bytes.len()).0 }.copy_from_slice(bytes);
        self.exchange(false, ptr::slice_from_raw_parts_mut(start, bytes.len()), key)
    }
}

impl<R: Library> Drop for Device<R> {
    fn drop(&mut self) {
        // SAFETY: the key was made for this range.
        unsafe { self.registrar.deregister(self.far, FAR_LEN, self.far_key.take().unwrap()) }
            .unwrap();
    }
}

/// Opens every region to peers, so that the conformance tests also check remote keys.
pub struct Opened<R>(R);

impl<R: Registrar> Registrar for Opened<R> {
    type Key = R::Key;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, how: Access) -> io::Result<R::Key> {
        // SAFETY: the caller's word, and the only peer is the test.
        unsafe { self.0.register(start, len, how | OPEN_TO_PEERS) }
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: R::Key) -> io::Result<()> {
        // SAFETY: the caller's word.
        unsafe { self.0.deregister(start, len, key) }
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }
}

/// The rigs share the loop, so only one may be in use at a time.
impl<R: Library> Device<R> {
    /// Keys as the local side of a transfer uses them. Short transfers may be copied unchecked.
    pub fn local(&self) -> Rig<R> {
        let device = Self::on(self.ends.clone(), self.registrar.clone());
        Rig {
            registrar: self.registrar.clone(),
            devices: vec![Box::new(device)],
            checks_keys: None,
        }
    }

    /// Keys as a peer uses them. Over TCP, UCX has no keys, and serves any address.
    pub fn remote(&self, flags: u32) -> Rig<Opened<R>> {
        let mut device = Self::on(self.ends.clone(), self.registrar.clone());
        device.is_peer = true;
        let checks_keys = (R::NAME == "fabric" || flags & Loop::VERBS != 0).then_some(true);
        Rig {
            registrar: Opened(self.registrar.clone()),
            devices: vec![Box::new(device)],
            checks_keys,
        }
    }
}
