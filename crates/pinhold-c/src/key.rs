//! Keys, as C reads them.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use pinhold::registrar::{AnyKey, FabricKey, UcxKey, UringKey, VerbsKey};

/// `pinhold_key`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PublicKey {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) handle: *mut c_void,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pub(crate) index: u32,
}

impl PublicKey {
    pub(crate) fn blank(start: NonNull<u8>, len: usize) -> Self {
        Self { start: start.as_ptr(), len, handle: ptr::null_mut(), lkey: 0, rkey: 0, index: 0 }
    }
}

// SAFETY: a key's pointers are only handed to C, which the header allows on any thread.
unsafe impl Send for PublicKey {}
// SAFETY: as above.
unsafe impl Sync for PublicKey {}

/// The public fields of a buffer, a slice or a segment.
#[repr(C)]
pub(crate) struct KeyedBytes {
    pub(crate) data: *mut u8,
    pub(crate) len: usize,
    pub(crate) key: *const PublicKey,
}

/// `pinhold_fabric_key`.
#[repr(C)]
struct PublicFabricKey {
    mr: *mut c_void,
    desc: *mut c_void,
    key: u64,
    remote_start: u64,
}

/// `pinhold_ucx_key`.
#[repr(C)]
struct PublicUcxKey {
    memh: *mut c_void,
    packed_rkey: *const u8,
    packed_rkey_len: usize,
}

#[repr(C)]
pub(crate) struct Key {
    pub(crate) public: PublicKey,
    /// The registrar's own key, unless the region is adopted.
    pub(crate) own: Option<AnyKey>,
    /// What `public.handle` points into, if that is ours. The heap keeps it in place.
    details: Option<Box<dyn Any>>,
}

// SAFETY: the details are plain pointers and numbers, like those of the public key.
unsafe impl Send for Key {}
// SAFETY: as above.
unsafe impl Sync for Key {}

impl From<PublicKey> for Key {
    fn from(public: PublicKey) -> Self {
        Self { public, own: None, details: None }
    }
}

impl Key {
    /// Shows C what it needs of the key that a registrar has made for these bytes.
    pub(crate) fn new(start: NonNull<u8>, len: usize, own: AnyKey) -> Self {
        let mut key = Self::from(PublicKey::blank(start, len));
        let public = &mut key.public;
        if let Some(it) = own.downcast_ref::<VerbsKey>() {
            (public.handle, public.lkey, public.rkey) = (it.mr(), it.lkey(), it.rkey());
        } else if let Some(it) = own.downcast_ref::<UringKey>() {
            public.index = it.index().into();
        } else if let Some(callers) = own.downcast_ref::<PublicKey>() {
            *public = *callers;
        } else if let Some(it) = own.downcast_ref::<FabricKey>() {
            let (mr, desc, remote_start) = (it.mr(), it.desc(), it.remote_address(start.as_ptr()));
            key.point_at(vec![PublicFabricKey { mr, desc, key: it.key(), remote_start }]);
        } else if let Some(it) = own.downcast_ref::<UcxKey>() {
            let (memh, packed) = (it.memh(), it.packed_rkey());
            let packed_rkey = if packed.is_empty() { ptr::null() } else { packed.as_ptr() };
            key.point_at(vec![PublicUcxKey { memh, packed_rkey, packed_rkey_len: packed.len() }]);
        } else if let Some(members) = own.downcast_ref::<Box<[Option<Self>]>>() {
            let public = |it: &Option<Self>| it.as_ref().map_or(ptr::null(), |it| &it.public);
            key.point_at(members.iter().map(public).collect());
        }
        Self { own: Some(own), ..key }
    }

    fn point_at<T: 'static>(&mut self, details: Vec<T>) {
        self.public.handle = details.as_ptr().cast_mut().cast();
        self.details = Some(Box::new(details));
    }
}
