//! Copies the application's own buffer into a pool's, and sends that.

use anyhow::Result;
use pinhold::{Domain, Pool, Registrar};

use super::interface::{Message, Shape, Strategy, Wire};
use super::pool::warm_pool;

struct Copied<R: Registrar>(Pool<R>);

pub(super) fn make<R: Registrar>(domain: &Domain<R>, shape: Shape) -> Result<Box<dyn Strategy<R>>> {
    Ok(Box::new(Copied(warm_pool(domain, shape)?)))
}

impl<R: Registrar> Strategy<R> for Copied<R> {
    fn send(&self, message: Message<'_>, own: &mut [u8], wire: Wire<'_, R>) -> Result<()> {
        message.produce_in(own);
        let mut buffer = self.0.get(own.len())?;
        // Keeps the compiler from copying straight from the message.
        buffer.copy_from_slice(std::hint::black_box(own));
        wire.send(&buffer, buffer.key())
    }
}
