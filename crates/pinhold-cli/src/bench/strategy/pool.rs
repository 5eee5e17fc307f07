//! Produces each message in a pool's buffer, which is registered already.

use anyhow::Result;
use pinhold::{Domain, Pool, Registrar};

use super::interface::{Message, Shape, Strategy, Wire};

struct InPool<R: Registrar>(Pool<R>);

pub(super) fn make<R: Registrar>(domain: &Domain<R>, shape: Shape) -> Result<Box<dyn Strategy<R>>> {
    Ok(Box::new(InPool(warm_pool(domain, shape)?)))
}

/// A pool that has grown to what the threads need, as it would have in a long run.
pub(super) fn warm_pool<R: Registrar>(domain: &Domain<R>, shape: Shape) -> Result<Pool<R>> {
    let Shape { size, threads } = shape;
    Ok(Pool::builder(domain)
        .name("bench")
        .class(size, usize::MAX)
        .preallocate(size, threads)
        .build()?)
}

impl<R: Registrar> Strategy<R> for InPool<R> {
    fn send(&self, message: Message<'_>, _: &mut [u8], wire: Wire<'_, R>) -> Result<()> {
        let mut buffer = self.0.get(message.len())?;
        message.produce_in(&mut buffer);
        wire.send(&buffer, buffer.key())
    }
}
