//! What a pool's handles and buffers share.

use std::sync::{Mutex, PoisonError};

use pinhold::registrar::Uring;
use pinhold::{Pool, VecBuffer};

/// The only handle on the pool, so no buffer is handed out once this is dropped.
pub(crate) struct Stock {
    /// Buffers that the kernel may still use, because their ring was closed before their operation
    /// had completed. Closing a ring does not wait for its operations.
    ///
    /// They are dropped just before the pool, which then unmaps their slabs. That is safe at any
    /// time: the kernel reaches these buffers through pages that it has pinned, not by address.
    abandoned: Mutex<Vec<VecBuffer<Uring>>>,
    pub(crate) pool: Pool<Uring>,
}

impl Stock {
    pub(crate) fn new(pool: Pool<Uring>) -> Self {
        Self { abandoned: Mutex::default(), pool }
    }

    /// Keeps a buffer from ever being handed out again.
    pub(crate) fn abandon(&self, buffer: VecBuffer<Uring>) {
        self.abandoned.lock().unwrap_or_else(PoisonError::into_inner).push(buffer);
    }
}
