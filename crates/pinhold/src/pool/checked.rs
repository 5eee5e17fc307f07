//! Checked mode, which poisons a slab's free buffers and notes who has the others. A checked
//! pool's gates stay closed, so all of this runs under the pool's lock.

use std::slice;

use super::id::BufferId;
use super::slab::PoolSlab;
use super::taker::Taker;
use crate::runtime::callback::say;
use crate::{ByteSize, Error, ErrorKind, Result};

const POISON: u8 = 0xDB;

impl PoolSlab {
    /// Prepares a new slab whose first `keep` buffers go straight to a caller.
    pub(super) fn start_checking(&mut self, keep: usize) {
        self.takers = (0..self.buffers).map(|index| (index < keep).then(Taker::current)).collect();
        let (first, free) = (self.share.first_byte(), self.buffers - keep);
        // SAFETY: the slab is new, so nobody else uses these buffers.
        unsafe { first.add(keep * self.size).write_bytes(POISON, free * self.size) };
        if keep > 0 {
            say!(Trace, "get {first:p}");
        }
    }

    /// Looks for a write to any of the slab's free buffers.
    pub(super) fn check_free(&self) -> Result<()> {
        let mut free = (0..self.takers.len()).filter(|&index| self.takers[index].is_none());
        free.try_for_each(|index| check_poison(self.buffer(index), self.size))
    }

    /// Marks a free buffer as out, unless something has written to it.
    pub(super) fn check_out(&mut self, id: BufferId, zeroed: bool) -> Result<()> {
        check_poison(id, self.size)?;
        self.takers[id.index(self.size)] = Some(Taker::current());
        if zeroed {
            // SAFETY: the buffer was just taken, and has this size.
            unsafe { id.start().write_bytes(0, self.size) };
        }
        say!(Trace, "get {:p}", id.start());
        Ok(())
    }

    /// Marks a buffer that is out as free, and poisons it.
    pub(super) fn check_in(&mut self, id: BufferId) {
        self.takers[id.index(self.size)] = None;
        // SAFETY: the caller has given the buffer up, and it has this size.
        unsafe { id.start().write_bytes(POISON, self.size) };
        say!(Trace, "put {:p}", id.start());
    }
}

/// Finds a write to a free buffer, and poisons the buffer again to report that only once.
fn check_poison(id: BufferId, size: usize) -> Result<()> {
    // SAFETY: the buffer is free and the pool is locked, so no correct program touches it.
    let bytes = unsafe { slice::from_raw_parts_mut(id.start().as_ptr(), size) };
    // The fold has no early exit, so it is vectorised.
    if bytes.iter().fold(0, |changed, byte| changed | (byte ^ POISON)) == 0 {
        return Ok(());
    }
    let offset = bytes.iter().position(|&byte| byte != POISON).unwrap_or(0);
    bytes.fill(POISON);
    let message = format!(
        "write after free: byte {offset} of the {} buffer at {:p} changed while it was free. Keep \
         each buffer until its I/O has completed.",
        ByteSize(size),
        id.start()
    );
    Err(Error::new(ErrorKind::Corrupt, message))
}

/// Returns the buffer's slab, or reports a double free if the slab is gone or the buffer is free.
pub(super) fn ensure_out(slab: Option<&mut PoolSlab>, id: BufferId) -> Result<&mut PoolSlab> {
    slab.filter(|slab| matches!(slab.takers.get(id.index(slab.size)), Some(Some(_)))).ok_or_else(
        || {
            let at = id.start();
            let message =
                format!("double free: the buffer at {at:p} is free already. Free it once.");
            Error::new(ErrorKind::Corrupt, message)
        },
    )
}
