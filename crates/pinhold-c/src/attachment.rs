//! Device keys for an arena's blocks and views.

use std::ptr::NonNull;

use pinhold::Arena;

use crate::arguments::{self, Out, array, create, required};
use crate::carrier::{Carried, Carrier};
use crate::domain::Domain;
use crate::key::PublicKey;
use crate::registrar::Backend;
use crate::status::{Status, destroy, guard};

type Attachment = pinhold::arena::Attachment<Backend>;
type DeviceBytes = pinhold::arena::DeviceBytes<Backend>;

#[repr(C)]
pub(crate) struct PublicDeviceBytes {
    data: *mut u8,
    key: *const PublicKey,
}

impl Carried for DeviceBytes {
    const NAME: &str = "bytes";
    type Public = PublicDeviceBytes;
    type Room = [usize; 6];

    fn public(&mut self) -> PublicDeviceBytes {
        PublicDeviceBytes { data: self.as_ptr(), key: &self.key().public }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_attach(
    arena: Option<&Arena>,
    domain: Option<&Domain>,
    access: u32,
    attachment: Out<'_, Option<Box<Attachment>>>,
) -> Status {
    let attach = || {
        let (arena, domain) = (required(arena, "arena")?, required(domain, "domain")?);
        // SAFETY: the header asks the same of the caller.
        Ok(unsafe { arena.attach_with(domain, arguments::access(access)?) }?)
    };
    guard(|| create(attachment, "attachment", attach))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_attachment_destroy(attachment: Option<Box<Attachment>>) {
    destroy(attachment);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_attachment_hold(
    attachment: Option<&Attachment>,
    start: Option<NonNull<u8>>,
    len: usize,
    bytes: Out<'_, Carrier<DeviceBytes>>,
) -> Status {
    let hold = || {
        let (attachment, start) = (required(attachment, "attachment")?, required(start, "start")?);
        // SAFETY: the caller keeps the header's rules. The address counts even if `len` is 0.
        let wanted = unsafe { array(start.as_ptr(), len.max(1), "start") }?;
        Ok(attachment.hold(&wanted[..len])?)
    };
    guard(|| Carrier::give(bytes, hold))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_device_bytes_release(bytes: Option<&mut Carrier<DeviceBytes>>) -> Status {
    Carrier::end(bytes)
}
