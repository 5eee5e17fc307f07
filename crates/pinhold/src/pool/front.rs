//! A pool, as callers see it.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::buffer::Buffer;
use super::checked;
use super::lease::Lease;
use super::stats::PoolStats;
use super::stock::Stock;
use super::vec_buffer::VecBuffer;
use super::waiter::Waiter;
use crate::domain::{RawHold, checked_range};
use crate::metrics::Label;
use crate::registrar::Typed;
use crate::sys::page_size;
use crate::{Error, Registrar, Result};

/// Registered buffers in size classes, which any thread takes and returns without a lock. Clones
/// are the same pool.
///
/// It starts empty, grows within its domain's budget, and gives idle slabs back under pressure.
/// When the last clone is dropped, buffers that are still out are logged, and stay valid.
///
/// ```
/// use pinhold::{Domain, Pool, registrar::Mlock};
///
/// let domain = Domain::builder(Mlock::new()).build()?;
/// let pool = Pool::builder(&domain).build()?;
/// let mut buffer = pool.get(5)?;
/// buffer.copy_from_slice(b"hello");
/// assert_eq!(buffer.capacity(), 512);
/// # Ok::<(), pinhold::Error>(())
/// ```
pub struct Pool<R: Registrar> {
    pub(super) label: Label,
    pub(super) stock: Arc<Stock>,
    /// Only clones share this. The stock can outlive them, briefly or until all buffers are back.
    clones: Arc<TeardownGuard>,
    _registrar: Typed<R>,
}

/// Ends the pool when its last clone is dropped.
struct TeardownGuard(Arc<Stock>);

impl Drop for TeardownGuard {
    fn drop(&mut self) {
        if self.0.device().made_in.is_current() {
            self.0.tear_down();
        } else {
            // After a fork, buffers may still point into the stock, and its lock may be held.
            std::mem::forget(self.0.clone());
        }
    }
}

impl<R: Registrar> Pool<R> {
    /// # Safety
    ///
    /// The stock's registrar is an `R`.
    pub(super) unsafe fn new(stock: Arc<Stock>) -> Self {
        let clones = Arc::new(TeardownGuard(stock.clone()));
        Self { label: Label::default(), clones, stock, _registrar: PhantomData }
    }

    #[inline(always)]
    fn get_or(&self, len: usize, slow: impl FnOnce(&Stock) -> Result<Lease>) -> Result<Buffer<R>> {
        let lease = match self.stock.pop_local(len) {
            Some(lease) => lease,
            None => slow(&self.stock)?,
        };
        // SAFETY: the lease was just taken from this pool, for `len`.
        Ok(unsafe { Buffer::new(lease, len) })
    }

    /// For `libpinhold`, and not a part of the API: the hot path of [`Pool::get`] alone.
    #[doc(hidden)]
    #[inline(always)]
    pub fn attempt(&self, len: usize) -> Option<Buffer<R>> {
        // SAFETY: the lease was just taken from this pool, for `len`.
        self.stock.pop_local(len).map(|lease| unsafe { Buffer::new(lease, len) })
    }

    /// A buffer of `len` bytes. It may register memory, and fails at once if there is no room.
    #[inline(always)]
    pub fn get(&self, len: usize) -> Result<Buffer<R>> {
        self.get_or(len, |stock| stock.get_slow(len))
    }

    /// Like [`Pool::get`], for an empty buffer with room for at least `capacity` bytes. It cannot
    /// show the bytes of its last user.
    #[inline(always)]
    pub fn with_capacity(&self, capacity: usize) -> Result<VecBuffer<R>> {
        self.get(capacity).map(VecBuffer::from)
    }

    /// Like [`Pool::get`], for a buffer whose address is a multiple of `align`, as `O_DIRECT` needs.
    /// That is a power of two, up to the size of a page.
    #[inline]
    pub fn get_aligned(&self, len: usize, align: usize) -> Result<Buffer<R>> {
        let mut buffer = self.get(self.aligned_len(len, align)?)?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// The length to ask any kind of get for, so that its buffer has at least `len` bytes and is
    /// aligned as by [`Pool::get_aligned`].
    pub fn aligned_len(&self, len: usize, align: usize) -> Result<usize> {
        if !align.is_power_of_two() || align > page_size() {
            return Err(Error::invalid(format!(
                "cannot align a buffer to {align} bytes. Give a power of two up to {}, a page.",
                page_size()
            )));
        }
        // Slabs start at a page, so a class is as aligned as its size is. The last class, of size
        // 0, stands for temporary buffers, which are slabs of their own.
        let classes = &self.stock.classes[self.stock.class_of(len)..];
        let unaligned = classes.iter().take_while(|class| class.size & (align - 1) != 0);
        Ok(unaligned.last().map_or(len, |class| class.size + 1))
    }

    /// A buffer that is registered and free already, or else a
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) error that costs no allocation.
    ///
    /// It never calls the registrar, and never waits for a registration or a free. To reach a
    /// buffer in another thread's stack, it takes the pool's lock for a few microseconds.
    #[inline(always)]
    pub fn try_get(&self, len: usize) -> Result<Buffer<R>> {
        self.get_or(len, |stock| stock.try_get_slow(len))
    }

    /// Like [`Pool::get`], but waits up to `timeout` for room. Waiters are served in order.
    /// While one needs budget, later requests get only the free buffers of slabs that are in use
    /// anyway. What can never fit fails at once.
    #[inline]
    pub fn get_timeout(&self, len: usize, timeout: Duration) -> Result<Buffer<R>> {
        self.get_or(len, |stock| Waiter::new(stock, len).block(timeout))
    }

    /// Like [`Pool::get_timeout`] with no limit, on any runtime. Dropping the future loses nothing.
    /// A poll may register memory.
    pub async fn get_async(&self, len: usize) -> Result<Buffer<R>> {
        if let Some(buffer) = self.attempt(len) {
            return Ok(buffer);
        }
        let mut waiter = Waiter::new(&self.stock, len);
        // SAFETY: the lease was just taken from this pool, for `len`.
        let buffer = |lease| unsafe { Buffer::new(lease, len) };
        poll_fn(|task| waiter.poll_task(task.waker()).map_ok(buffer)).await
    }

    /// Whether [`Pool::try_get`] would get a buffer for `len` bytes right now. It is only a hint,
    /// since another thread may take it. While a request waits, this takes the pool's lock.
    pub fn has_free(&self, len: usize) -> bool {
        let stock = &self.stock;
        stock.device().made_in.is_current() && stock.has_free(stock.class_of(len))
    }

    /// [`Pool::get`], for a caller that keeps only the address. The key comes from
    /// [`Domain::lookup`](crate::Domain::lookup).
    pub fn alloc_raw(&self, len: usize) -> Result<NonNull<u8>> {
        self.get(len).map(Buffer::into_raw)
    }

    /// Takes back the buffer that starts at `start`, with its whole capacity as its length. An
    /// address that starts none of this pool's buffers is an error.
    ///
    /// # Safety
    ///
    /// If the address starts one of this pool's buffers, it came from [`Pool::alloc_raw`] or
    /// [`Buffer::into_raw`] and has not been given back since. A checked pool catches a second
    /// return, as long as the buffer is still free.
    pub unsafe fn from_raw(&self, start: NonNull<u8>) -> Result<Buffer<R>> {
        let stock = &self.stock;
        stock.device().check_process()?;
        let range = checked_range(start.as_ptr(), 1)?;
        // A cache's entry has a witness, and a tag with another meaning.
        let is_slab = |it: &RawHold| it.witness().is_none() && stock.bin_index(it.tag()).is_some();
        let slab = stock.domain.find(&range, is_slab);
        let lease = slab.as_ref().and_then(|slab| stock.buffer_at(slab, range.start));
        let lease = lease.ok_or_else(|| {
            Error::invalid(format!(
                "foreign pointer: none of this pool's buffers starts at {start:p}. Give back the \
                 address that the pool gave, to that pool, once."
            ))
        })?;
        if stock.settings.checked {
            checked::ensure_out(stock.books().slab_of(lease.id), lease.id)?;
        }
        // SAFETY: the buffer is this pool's, and by the contract the caller's.
        Ok(unsafe { Buffer::new(lease, lease.capacity()) })
    }

    /// Returns the buffer that starts at `start` to the pool.
    ///
    /// # Safety
    ///
    /// As for [`Pool::from_raw`].
    pub unsafe fn free_raw(&self, start: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.from_raw(start) }.map(drop)
    }

    /// Gives up every slab that has no buffer out, unless the pool keeps its keys. Returns what
    /// they cost against the budget.
    pub fn trim(&self) -> Result<usize> {
        let stock = &self.stock;
        stock.device().check_caller()?;
        stock.device().run_deferred();
        if stock.settings.keep_keys {
            return Ok(0);
        }
        Ok(stock.device().budget.giving_up(|| {
            let idle = stock.books().remove_idle(usize::MAX, usize::MAX);
            stock.end_slabs(idle).0
        }))
    }

    /// In a checked pool, reports a double free that a drop ran into, or a write to any buffer
    /// that is free. Each fault is reported once.
    pub fn check(&self) -> Result<()> {
        self.stock.device().check_process()?;
        if !self.stock.settings.checked {
            let message = "this pool keeps no checks. Build it with `checked(true)`.";
            return Err(Error::invalid(message));
        }
        self.stock.books().find_fault()
    }

    /// The pool's statistics.
    pub fn stats(&self) -> PoolStats {
        PoolStats::of(&self.stock)
    }
}

impl<R: Registrar> Clone for Pool<R> {
    fn clone(&self) -> Self {
        let label = self.label.clone();
        Self {
            label,
            stock: self.stock.clone(),
            clones: self.clones.clone(),
            _registrar: PhantomData,
        }
    }
}

impl<R: Registrar> fmt::Debug for Pool<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = f.debug_struct("Pool");
        pool.field("name", &self.label.name());
        pool.field("pinned_bytes", &self.stock.account.pinned()).finish_non_exhaustive()
    }
}
