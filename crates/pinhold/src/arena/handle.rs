//! Handles: what names a block to another process.

use std::fmt;

use super::format::{DETAIL_BITS, Geometry, LINE, LINE_BITS, Ticket};
use crate::{Error, ErrorKind, Result};

/// The ticket is on top, and starts inside a byte. A client of the first release claims with no
/// guard against a slab's end, so no eight bytes of a handle may read as the state that it seeks.
const TICKET_SHIFT: u32 = 128 - DETAIL_BITS;
const ID_BITS: u32 = TICKET_SHIFT - LINE_BITS;

/// Names one export, or one freezing, of one block in one arena. It is 16 bytes, and may be sent
/// over anything.
///
/// It is checked on every use, so a stale or garbled one is an error. It is not a secret: every
/// client of an arena can read all of it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle([u8; 16]);

impl Handle {
    /// The handle that exporting an inherited block gives.
    pub(super) const VOID: Self = Self([0; 16]);

    pub(super) fn new(geometry: &Geometry, offset: usize, ticket: Ticket) -> Self {
        let place = u128::from(geometry.id % (1 << ID_BITS)) << LINE_BITS | (offset / LINE) as u128;
        Self((u128::from(ticket.0) << TICKET_SHIFT | place).to_le_bytes())
    }

    /// The handle as bytes.
    pub fn to_bytes(self) -> [u8; 16] {
        self.0
    }

    /// The handle that [`Handle::to_bytes`] gave these bytes for.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    pub(super) fn offset(self) -> usize {
        u128::from_le_bytes(self.0) as usize % (1 << LINE_BITS) * LINE
    }

    pub(super) fn ticket(self) -> Ticket {
        Ticket((u128::from_le_bytes(self.0) >> TICKET_SHIFT) as u64)
    }

    /// Checks that this could be a handle of the arena with that geometry.
    pub(super) fn check(self, geometry: &Geometry) -> Result<()> {
        if self == Self::VOID {
            return Err(Error::invalid(
                "cannot use the handle: it is all zeroes. Exporting a block that was inherited \
                 through fork gives that, because the block is still the parent's.",
            ));
        }
        if self != Self::new(geometry, self.offset(), self.ticket()) {
            return Err(Error::invalid(
                "cannot use the handle: it is another arena's, or no handle at all. An arena that \
                 is removed and created again is another arena.",
            ));
        }
        if !geometry.admits(self.offset(), 0) {
            let message = "cannot use the handle: it points outside the arena's blocks, so it was \
                           garbled on its way.";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({:032x})", u128::from_le_bytes(self.0))
    }
}
