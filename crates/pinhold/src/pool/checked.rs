//! Checked mode: it poisons free buffers and knows which ones are out. The gates stay closed, so
//! all of this runs under the pool's lock.

use std::slice;

use super::books::{Locked, Slab};
use super::entry::Entry;
use super::stock::Stock;
use crate::runtime::callback::say;
use crate::{ByteSize, Error, ErrorKind, Result};

const POISON: u8 = 0xDB;

/// Which of a slab's buffers are out. It is empty unless the pool is checked.
pub(super) type InUse = Box<[bool]>;

impl Stock {
    /// Prepares a new slab whose first `keep` buffers go straight to a caller.
    pub(super) fn start_checking(&self, slab: &mut Slab, keep: usize) {
        slab.in_use = (0..slab.buffers).map(|index| index < keep).collect();
        let size = self.bins[slab.bin].size;
        // SAFETY: the slab is new, so nobody else uses these buffers.
        unsafe {
            slab.share
                .first_byte()
                .add(keep * size)
                .write_bytes(POISON, (slab.buffers - keep) * size)
        };
        if keep > 0 {
            say!(Trace, "get {:p}", slab.share.first_byte());
        }
    }

    /// Looks at a slab's free buffers. The caller has the pool's lock.
    pub(super) fn check_slab(&self, slab: &Slab) -> Result<()> {
        let size = self.bins[slab.bin].size;
        let mut free = slab.in_use.iter().enumerate().filter(|(_, out)| !**out);
        free.try_for_each(|(index, _)| {
            check_poison(Entry::new(slab.share.region(), index * size), size)
        })
    }
}

/// Finds a write to a free buffer, and poisons it again so that it is reported once.
fn check_poison(entry: Entry, size: usize) -> Result<()> {
    // SAFETY: the buffer is free and the pool is locked, so no correct program touches it.
    let bytes = unsafe { slice::from_raw_parts_mut(entry.start().as_ptr(), size) };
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
        entry.start()
    );
    Err(Error::new(ErrorKind::Corrupt, message))
}

pub(super) fn double_free(entry: Entry) -> Error {
    let start = entry.start();
    let message = format!("double free: the buffer at {start:p} is free already. Free it once.");
    Error::new(ErrorKind::Corrupt, message)
}

impl Locked<'_> {
    /// The buffer's size, 0 if it is temporary, and whether it is out.
    fn in_use(&mut self, entry: Entry) -> Option<(usize, &mut bool)> {
        let slab = self.books.slabs.get_mut(&entry.slab())?;
        let size = self.stock.bins[slab.bin].size;
        Some((size, slab.in_use.get_mut(entry.offset() / size.max(1))?))
    }

    pub(super) fn is_out(&mut self, entry: Entry) -> bool {
        self.in_use(entry).is_some_and(|(_, out)| *out)
    }

    pub(super) fn check_out(&mut self, entry: Entry) -> Result<()> {
        let zeroed = self.stock.settings.zeroed;
        let (size, out) = self.in_use(entry).expect("a free buffer has a slab");
        check_poison(entry, size)?;
        *out = true;
        if zeroed {
            // SAFETY: the buffer was just taken, and is this long.
            unsafe { entry.start().write_bytes(0, size) };
        }
        say!(Trace, "get {:p}", entry.start());
        Ok(())
    }

    /// Returns whether the buffer was out.
    pub(super) fn check_in(&mut self, entry: Entry) -> bool {
        let Some((size, out @ true)) = self.in_use(entry) else {
            self.note_fault(&double_free(entry));
            return false;
        };
        *out = false;
        // SAFETY: the caller has given the buffer up, and it is this long.
        unsafe { entry.start().write_bytes(POISON, size) };
        say!(Trace, "put {:p}", entry.start());
        true
    }

    pub(super) fn note_fault(&mut self, error: &Error) {
        say!(Error, "{error}");
        self.books.fault.get_or_insert_with(|| error.to_string());
    }

    /// Reports a fault that was caught earlier, or else looks at every free buffer.
    pub(super) fn check(&mut self) -> Result<()> {
        if let Some(message) = self.books.fault.take() {
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        self.books.slabs.values().try_for_each(|slab| self.stock.check_slab(slab))
    }
}
