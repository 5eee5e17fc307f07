//! Listing the buffers that are out. The list is worked out when asked for, as the statistics are.

use std::collections::BTreeSet;
use std::time::Instant;

use super::depot::Shelf;
use super::front::Pool;
use super::slab::PoolSlab;
use crate::{Registrar, Result};

/// A buffer that was out when [`Pool::outstanding`] was called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outstanding {
    address: usize,
    capacity: usize,
    is_temporary: bool,
    taken_at: Option<Instant>,
    thread: Option<(u32, String)>,
}

impl Outstanding {
    fn new(slab: &PoolSlab, index: usize) -> Self {
        let (taker, is_temporary) = (slab.takers.get(index).copied().flatten(), slab.size == 0);
        Self {
            address: slab.buffer(index).start().addr().get(),
            capacity: if is_temporary { slab.share.range().len() } else { slab.size },
            is_temporary,
            taken_at: taker.map(|taker| taker.time),
            thread: taker.map(|taker| (taker.thread_id, taker.thread_name())),
        }
    }

    /// The address of its first byte.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its whole size, whatever length was asked for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether it has a registration of its own, as an oversize buffer does.
    pub fn is_temporary(&self) -> bool {
        self.is_temporary
    }

    /// When it was taken, if the pool is checked.
    pub fn taken_at(&self) -> Option<Instant> {
        self.taken_at
    }

    /// The kernel's id of the thread that took it, as `ps -L` shows, if the pool is checked.
    pub fn thread_id(&self) -> Option<u32> {
        self.thread.as_ref().map(|(id, _)| *id)
    }

    /// The name that this thread had then, if the pool is checked. The kernel keeps 15 bytes of it.
    pub fn thread_name(&self) -> Option<&str> {
        self.thread.as_ref().map(|(_, name)| name.as_str())
    }
}

impl<R: Registrar> Pool<R> {
    /// The buffers that are out, by address. A [checked](crate::PoolBuilder::checked) pool also says
    /// which thread took each and when, and lists the oldest first.
    ///
    /// The list is exact. To make it, this empties every thread's stack and holds up all gets and
    /// drops, for a time in proportion to the pool's buffers. [`Pool::stats`] holds up nobody.
    ///
    /// ```
    /// # let domain = pinhold::Domain::builder(pinhold::registrar::Mlock::new()).build()?;
    /// let pool = pinhold::Pool::builder(&domain).checked(true).build()?;
    /// let buffer = pool.get(4096)?;
    /// let out = pool.outstanding()?;
    /// assert_eq!(out[0].address(), buffer.as_ptr().addr());
    /// println!("{:?} took it at {:?}", out[0].thread_name(), out[0].taken_at());
    /// # Ok::<(), pinhold::Error>(())
    /// ```
    pub fn outstanding(&self) -> Result<Vec<Outstanding>> {
        let stock = &self.stock;
        stock.device().check_process()?;
        let mut locked = stock.books();
        locked.close_gates();
        let mut free = Vec::new();
        for (bin, shelf) in stock.bins.iter().flat_map(|bin| Shelf::ALL.map(|it| (bin, it))) {
            let ids = bin.depot.take_all(shelf);
            bin.depot.give(shelf, &ids);
            free.extend(ids);
        }
        let (free, mut out) = (BTreeSet::from_iter(free), Vec::new());
        for slab in locked.books.slabs.values() {
            let indexes = (0..slab.buffers).filter(|&index| !free.contains(&slab.buffer(index)));
            out.extend(indexes.map(|index| Outstanding::new(slab, index)));
        }
        drop(locked);
        out.sort_unstable_by_key(|buffer| (buffer.taken_at, buffer.address));
        Ok(out)
    }
}
