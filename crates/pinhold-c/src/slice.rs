//! Read-only parts of a frozen buffer.

use std::mem::MaybeUninit;
use std::ptr;

use crate::arguments::{Out, required};
use crate::carrier::{Carried, Carrier};
use crate::key::KeyedBytes;
use crate::ordering::Handoff;
use crate::pool::Buffer;
use crate::registrar::Backend;
use crate::status::{Status, guard};

struct Slice {
    bytes: pinhold::Slice<Backend>,
    /// The buffer's address, by which ThreadSanitizer knows it.
    buffer: usize,
}

impl Carried for Slice {
    const NAME: &str = "slice";
    type Public = KeyedBytes;
    type Room = [usize; 5];

    fn public(&mut self) -> KeyedBytes {
        let bytes = &self.bytes;
        KeyedBytes { data: bytes.as_ptr().cast_mut(), len: bytes.len(), key: &bytes.key().public }
    }

    fn handoff(&self) -> Handoff<'static> {
        Handoff::Buffer(ptr::without_provenance(self.buffer))
    }
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_buffer_freeze(
    buffer: Option<&mut Carrier<Buffer>>,
    slice: Out<'_, Carrier<Slice>>,
) -> Status {
    let freeze = || {
        let bytes = required(buffer, "buffer")?.take()?.freeze();
        Ok(Slice { buffer: bytes.as_ptr().addr(), bytes })
    };
    guard(|| Carrier::give(slice, freeze))
}

/// The arguments are pointers, since references could not be the same.
#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_slice_cut(
    slice: *const Carrier<Slice>,
    offset: usize,
    len: usize,
    part: *mut MaybeUninit<Carrier<Slice>>,
) -> Status {
    guard(|| {
        if !slice.is_null() && ptr::addr_eq(slice, part) {
            let message = "`part` is the slice itself, which would be lost. Give another struct.";
            return Err(Status::InvalidInput.because(message));
        }
        // SAFETY: each is NULL or valid, and they differ.
        let (slice, part) = unsafe { (slice.as_ref(), part.as_mut()) };
        Carrier::give(part, || {
            let Slice { bytes, buffer } = required(slice, "slice")?.peek()?;
            Ok(Slice { bytes: bytes.slice(offset..offset.saturating_add(len))?, buffer: *buffer })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_slice_in_flight(
    slice: Option<&mut Carrier<Slice>>,
    token: Out<'_, u64>,
) -> Status {
    Carrier::in_flight(slice, token)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_slice_release(slice: Option<&mut Carrier<Slice>>) -> Status {
    Carrier::end(slice)
}
