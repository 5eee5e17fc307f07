//! Buffers of one length that a caller keeps to itself, like a core's cache in DPDK's mempool.

use std::ptr::NonNull;
use std::{fmt, mem};

use super::buffer::Buffer;
use super::front::Pool;
use super::id::BufferId;
use super::lease::{HomeRow, Lease};
use super::stock::Stock;
use crate::memory::per_thread::Current;
use crate::runtime::fork::Generation;
use crate::sys::out_of_line;
use crate::{Budget, Error, Registrar, Result};

const MOST_KEPT: usize = 1 << 16;

/// Keeps buffers of one length for one loop, which gets them again faster than from their pool.
///
/// What it keeps counts as in use, so nobody else can have it. It all goes back to the pool with
/// [`Stash::clear`], with the stash's drop, and with any put while a request waits on the budget.
/// Like a clone, it keeps its pool from ending.
///
/// ```
/// # let domain = pinhold::Domain::builder(pinhold::registrar::Mlock::new()).build()?;
/// # let pool = pinhold::Pool::builder(&domain).build()?;
/// let mut stash = pool.stash(1500, 256)?;
/// for _ in 0..1000 {
///     let mut packet = stash.get()?;
///     packet.fill(7);
///     stash.put(packet);
/// }
/// assert_eq!(pool.stats().class_for(1500).used(), 1);
/// # Ok::<(), pinhold::Error>(())
/// ```
pub struct Stash<R: Registrar> {
    /// The buffers that it keeps, with their addresses. All have `home`. The vector never grows.
    kept: Vec<(BufferId, NonNull<u8>)>,
    home: HomeRow,
    len: usize,
    /// Copies of the domain's, which spare each call the way there.
    made_in: Generation,
    budget: Budget,
    pool: Pool<R>,
}

// SAFETY: it owns buffers and a pool, which are `Send` and `Sync`, and `home` points into the pool.
unsafe impl<R: Registrar> Send for Stash<R> {}
// SAFETY: a shared reference only reads.
unsafe impl<R: Registrar> Sync for Stash<R> {}

impl<R: Registrar> Pool<R> {
    /// An empty [`Stash`] that keeps up to `count` buffers of `len` bytes, and at most 65,536.
    ///
    /// It keeps nothing if the pool is zeroed or checked, or has no class for `len`.
    pub fn stash(&self, len: usize, count: usize) -> Result<Stash<R>> {
        let (stock, class) = (&self.stock, self.stock.class_of(len));
        stock.device().check_process()?;
        if count > MOST_KEPT {
            return Err(Error::invalid(format!(
                "cannot stash {count} buffers. Give a count of at most {MOST_KEPT}."
            )));
        }
        Current::refresh(); // This finds the thread's NUMA node.
        let may_keep =
            stock.classes[class].size != 0 && !stock.settings.zeroed && !stock.settings.checked;
        Ok(Stash {
            kept: Vec::with_capacity(if may_keep { count } else { 0 }),
            home: stock.near_home(class as u8),
            len,
            made_in: stock.device().made_in,
            budget: stock.device().budget.clone(),
            pool: self.clone(),
        })
    }
}

// The slow paths are out of line and are not given the stash's address, so that a caller's loop can
// keep the count in a register.

#[cold]
#[inline(never)]
fn take(stock: &Stock, len: usize, slow: fn(&Stock, usize) -> Result<Lease>) -> Result<Lease> {
    stock.pop_local(len).map_or_else(|| slow(stock, len), Ok)
}

/// # Safety
///
/// As for [`Lease::put`].
#[cold]
#[inline(never)]
unsafe fn give_back(lease: Lease) {
    // SAFETY: the caller keeps the same contract.
    unsafe { lease.put() }
}

impl<R: Registrar> Stash<R> {
    #[inline(always)]
    fn get_or(&mut self, slow: fn(&Stock, usize) -> Result<Lease>) -> Result<Buffer<R>> {
        if self.made_in.is_current()
            && let Some((id, start)) = self.kept.pop()
        {
            // SAFETY: the stash owned this buffer, whose class is that of `len`.
            return Ok(unsafe { Buffer::at(start, Lease { id, home: self.home }, self.len) });
        }
        let lease = take(&self.pool.stock, self.len, slow)?;
        // The stash is empty, since a pool refuses a forked child. So it can follow its thread to
        // another NUMA node.
        self.home = self.pool.stock.near_home(self.home.tag());
        // SAFETY: the lease was just taken from this pool, for `len`.
        Ok(unsafe { Buffer::new(lease, self.len) })
    }

    /// The buffer that was put last, or else one from [`Pool::get`]. It is an ordinary buffer, which
    /// goes back to the pool if it is dropped.
    #[inline(always)]
    pub fn get(&mut self) -> Result<Buffer<R>> {
        self.get_or(Stock::get_slow)
    }

    /// The same, with [`Pool::try_get`].
    #[inline(always)]
    pub fn try_get(&mut self) -> Result<Buffer<R>> {
        self.get_or(Stock::try_get_slow)
    }

    /// Keeps `buffer`. It goes back to its own pool instead if the stash is full, or if it is of
    /// another pool, class or NUMA node.
    #[inline(always)]
    pub fn put(&mut self, buffer: Buffer<R>) {
        let (lease, start) = (buffer.lease(), buffer.start());
        mem::forget(buffer);
        // A request that has only just begun to wait is seen by a later put.
        if self.budget.queue().is_occupied() {
            out_of_line();
            self.clear();
        } else if lease.home == self.home && self.kept.len() != self.kept.capacity() {
            return self.kept.push((lease.id, start));
        }
        // SAFETY: the buffer was forgotten, so the lease is ours.
        unsafe { give_back(lease) };
    }

    /// Gives all that it keeps back to the pool.
    #[inline(always)]
    pub fn clear(&mut self) {
        while let Some((id, _)) = self.kept.pop() {
            // SAFETY: the stash owned this buffer, and no longer has it.
            unsafe { give_back(Lease { id, home: self.home }) };
        }
    }
}

impl<R: Registrar> Drop for Stash<R> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<R: Registrar> fmt::Debug for Stash<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stash").field("len", &self.len).field("kept", &self.kept.len()).finish()
    }
}
