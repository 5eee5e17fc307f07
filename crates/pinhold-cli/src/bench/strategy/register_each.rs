//! Registers the application's own buffer for each message, and deregisters it afterwards.

use std::ptr::NonNull;

use anyhow::Result;
use pinhold::{Access, Domain, Registrar};

use super::interface::{Message, Shape, Strategy, Wire};

struct RegisterEach<R: Registrar>(Domain<R>);

pub(super) fn make<R: Registrar>(domain: &Domain<R>, _: Shape) -> Result<Box<dyn Strategy<R>>> {
    Ok(Box::new(RegisterEach(domain.clone())))
}

impl<R: Registrar> Strategy<R> for RegisterEach<R> {
    fn send(&self, message: Message<'_>, own: &mut [u8], wire: Wire<'_, R>) -> Result<()> {
        message.produce_in(own);
        let start = NonNull::from(&*own).cast();
        // SAFETY: `own` outlives the registration, and the device only reads it.
        let registration = unsafe { self.0.register_raw(start, own.len(), Access::LOCAL_READ) }?;
        wire.send(own, registration.regions()[0].key())?;
        Ok(registration.deregister()?)
    }
}
