//! A pool on the ring of one runtime.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io};

use compio::runtime::Runtime;
use pinhold::registrar::Uring;
use pinhold::{Budget, Domain, Pool, PoolBuilder, PoolStats, Result};

use crate::buffer::FixedBuffer;
use crate::stock::Stock;

/// Buffers that are registered with the ring of one runtime. Clones are the same pool.
///
/// It does not keep the ring open, so it can be dropped before or after the runtime.
#[derive(Clone)]
pub struct FixedPool(Arc<Stock>);

/// The settings of a [`FixedPool`].
#[must_use]
pub struct FixedPoolBuilder<'a> {
    runtime: &'a Runtime,
    slots: Range<u16>,
    budget: Option<Budget>,
}

impl FixedPoolBuilder<'_> {
    /// The slots of the ring's table of fixed buffers that the pool may use, one for each slab. The
    /// default is `0..1024`. The first pool on a ring sets the table's size.
    pub fn slots(self, slots: Range<u16>) -> Self {
        Self { slots, ..self }
    }

    /// The limit on pinned bytes, which the pools of several runtimes can share. By default each
    /// pool has a [`Budget::default`] of its own.
    pub fn budget(self, budget: &Budget) -> Self {
        Self { budget: Some(budget.clone()), ..self }
    }

    /// Builds a pool with pinhold's defaults. It needs compio's io_uring driver, and Linux 5.16.
    pub fn build(self) -> io::Result<FixedPool> {
        self.build_with(|pool| pool)
    }

    /// Builds a pool with the classes, the reserve or whatever else `configure` sets.
    pub fn build_with(
        self,
        configure: impl FnOnce(PoolBuilder<Uring>) -> PoolBuilder<Uring>,
    ) -> io::Result<FixedPool> {
        if !self.runtime.driver_type().is_iouring() {
            let message = "cannot use fixed buffers: this runtime polls. Give it compio's io_uring \
                           driver, or use plain buffers.";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        // SAFETY: the runtime is borrowed, and keeps its descriptor open.
        let ring = unsafe { BorrowedFd::borrow_raw(self.runtime.as_raw_fd()) };
        // compio frees the buffers of its own operations when it closes the ring, so nothing else
        // may keep the ring, and with it those operations, alive.
        let mut domain = Domain::builder(Uring::weak(ring, self.slots)?);
        if let Some(budget) = &self.budget {
            domain = domain.shared_budget(budget);
        }
        let pool = configure(Pool::builder(&domain.build()?)).build()?;
        Ok(FixedPool(Arc::new(Stock::new(pool))))
    }
}

impl FixedPool {
    /// Starts to build a pool for `runtime`. Inside a task, that is `&Runtime::current()`.
    pub fn builder(runtime: &Runtime) -> FixedPoolBuilder<'_> {
        FixedPoolBuilder { runtime, slots: 0..1024, budget: None }
    }

    /// An empty buffer with room for `capacity` bytes. It may register memory, and fails at once if
    /// there is no room. From a capacity of 4 KiB, its address suits `O_DIRECT`.
    pub fn get(&self, capacity: usize) -> Result<FixedBuffer> {
        Ok(FixedBuffer::new(self.0.pool.get(capacity)?, &self.0))
    }

    /// Like [`FixedPool::get`], but it never registers memory, as with [`Pool::try_get`].
    pub fn try_get(&self, capacity: usize) -> Result<FixedBuffer> {
        Ok(FixedBuffer::new(self.0.pool.try_get(capacity)?, &self.0))
    }

    /// Like [`FixedPool::get`], but it waits for room, as with [`Pool::get_async`].
    pub async fn get_async(&self, capacity: usize) -> Result<FixedBuffer> {
        Ok(FixedBuffer::new(self.0.pool.get_async(capacity).await?, &self.0))
    }

    /// Gives up every slab that has no buffer out, as with [`Pool::trim`].
    pub fn trim(&self) -> Result<usize> {
        self.0.pool.trim()
    }

    /// The pool's statistics.
    pub fn stats(&self) -> PoolStats {
        self.0.pool.stats()
    }
}

impl fmt::Debug for FixedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FixedPool").field(&self.0.pool).finish()
    }
}

impl fmt::Debug for FixedPoolBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("FixedPoolBuilder");
        builder.field("slots", &self.slots).field("budget", &self.budget).finish()
    }
}
