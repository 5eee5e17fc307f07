//! A cache's name, and whether `pinhold top` shows it.

use super::front::{Cache, CacheBuilder};
use crate::Registrar;

impl<R: Registrar> CacheBuilder<R> {
    /// Names the cache for people, with any text of 1 to 200 bytes. It need not be unique.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.naming.name = Some(name.into().into());
        self
    }

    /// Shows the cache's statistics to this user's `pinhold top` and `pinhold metrics`, as
    /// [`PoolBuilder::metrics`](crate::PoolBuilder::metrics) does for a pool. Off by default.
    pub fn metrics(mut self, show: bool) -> Self {
        self.naming.has_metrics = show;
        self
    }
}

impl<R: Registrar> Cache<R> {
    /// The name that its builder was given.
    pub fn name(&self) -> Option<&str> {
        self.label.name()
    }
}
