//! Sends the application's own buffer, with the key that a cache has for it.

use anyhow::Result;
use pinhold::{Cache, Domain, Registrar};

use super::interface::{Message, Shape, Strategy, Wire};

struct Cached<R: Registrar>(Cache<R>);

pub(super) fn make<R: Registrar>(domain: &Domain<R>, _: Shape) -> Result<Box<dyn Strategy<R>>> {
    Ok(Box::new(Cached(Cache::builder(domain).name("bench").build()?)))
}

impl<R: Registrar> Strategy<R> for Cached<R> {
    fn send(&self, message: Message<'_>, own: &mut [u8], wire: Wire<'_, R>) -> Result<()> {
        message.produce_in(own);
        let source = self.0.get(own)?;
        wire.send(&source, source.key())
    }

    fn advice(&self) -> Option<&'static str> {
        self.0.stats().advice()
    }
}
