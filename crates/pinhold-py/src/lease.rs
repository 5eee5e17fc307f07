//! Writable memory that passes from a loader's worker to the process that trains.
//!
//! An exported block would be stranded if nobody claimed it, and a claimed one would not outlive its
//! owner's use in a forked child. A frozen block has neither fault: it lives exactly as long as some
//! living process has a view of it, an inherited one included. So a lease is a view of a frozen
//! block, whose bytes it reaches through the arena's writable mapping.
//!
//! The block's first line is a receipt. The sender keeps its lease until the receiver has set that.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use pinhold::{Arena, Handle, View};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::arena::Store;
use crate::error::OrRaise;
use crate::memory::lend;

/// A whole line, so that the bytes behind it are as aligned as torch's own.
const RECEIPT_LEN: usize = 64;

/// Makes and joins the leases of one arena, which it keeps open.
#[pyclass(frozen, module = "pinhold._native")]
pub struct Lessor {
    arena: Arena,
    leased: Arc<AtomicUsize>,
}

impl Lessor {
    fn lease(&self, view: View) -> PyResult<Lease> {
        let start = self.arena.address_of(view.offset());
        let (Some(start), Some(len)) = (start, view.len().checked_sub(RECEIPT_LEN)) else {
            return Err(PyValueError::new_err("cannot join the block: it is no lease."));
        };
        // Relaxed: the count orders nothing.
        self.leased.fetch_add(len, Ordering::Relaxed);
        Ok(Lease { view, start, len, leased: Arc::clone(&self.leased) })
    }
}

#[pymethods]
impl Lessor {
    #[new]
    fn new(arena: &Store) -> PyResult<Self> {
        Ok(Self { arena: arena.arena()?, leased: Arc::default() })
    }

    /// The arena's whole size.
    #[getter]
    fn size(&self) -> usize {
        self.arena.size()
    }

    /// The bytes of this lessor's leases that are alive.
    #[getter]
    fn leased(&self) -> usize {
        // Relaxed: the count orders nothing.
        self.leased.load(Ordering::Relaxed)
    }

    /// The descriptor of the arena's file.
    fn fileno(&self) -> RawFd {
        self.arena.as_fd().as_raw_fd()
    }

    /// Where in that file an address is, if it is in the arena.
    fn offset_of(&self, address: usize) -> Option<usize> {
        self.arena.offset_of(ptr::without_provenance(address))
    }

    /// A new lease of `len` bytes, which hold whatever was there before.
    fn alloc(&self, py: Python<'_>, len: usize) -> PyResult<Lease> {
        let frozen = py.detach(|| -> pinhold::Result<_> {
            let mut block = self.arena.alloc(len.saturating_add(RECEIPT_LEN))?;
            block[0] = 0;
            Ok(block.freeze()?)
        });
        self.lease(frozen.or_raise()?)
    }

    /// A lease on the bytes of another process's lease, which then counts as received.
    fn join(&self, py: Python<'_>, handle: [u8; 16]) -> PyResult<Lease> {
        let view = py.detach(|| self.arena.view(Handle::from_bytes(handle)));
        let lease = self.lease(view.or_raise()?)?;
        // Release: the sender's Acquire in `is_received` sees this view before it drops its own.
        lease.receipt().store(true, Ordering::Release);
        Ok(lease)
    }
}

/// Writable bytes with the buffer protocol. They are freed with the last lease on them.
#[pyclass(frozen, module = "pinhold._native")]
pub struct Lease {
    view: View,
    /// The block's start in the writable mapping.
    start: NonNull<u8>,
    len: usize,
    leased: Arc<AtomicUsize>,
}

// SAFETY: the view keeps the bytes mapped for every thread, and Rust only touches the atomic receipt.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

impl Lease {
    fn receipt(&self) -> &AtomicBool {
        // SAFETY: the byte is mapped while the view lives. `alloc` cleared it before the block had
        // a handle, and since then only this atomic has written it.
        unsafe { AtomicBool::from_ptr(self.start.as_ptr().cast()) }
    }
}

#[pymethods]
impl Lease {
    /// What `Lessor.join` takes.
    #[getter]
    fn handle(&self) -> Option<[u8; 16]> {
        self.view.handle().map(Handle::to_bytes)
    }

    /// Whether another lease has joined this one.
    #[getter]
    fn is_received(&self) -> bool {
        // Acquire: pairs with the Release in `join`.
        self.receipt().load(Ordering::Acquire)
    }

    fn __len__(&self) -> usize {
        self.len
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        request: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { start, len, .. } = *this.get();
        let bytes = ptr::slice_from_raw_parts(start.as_ptr().wrapping_add(RECEIPT_LEN), len);
        // SAFETY: the view keeps the bytes in place while this object lives. Writing them breaks no
        // reader's trust, since only leases view this block, and none reads through its view.
        unsafe { lend(&this, bytes, false, request, flags) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Relaxed: the count orders nothing.
        self.leased.fetch_sub(self.len, Ordering::Relaxed);
    }
}
