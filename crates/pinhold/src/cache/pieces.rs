//! How much of each tracked block is registered in pieces, to tell when the whole is cheaper.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ptr;

use crate::Access;
use crate::domain::Share;
use crate::witness::{Seal, Witness};

/// After a try for a whole block, further pieces must add up to this share of it before the next.
const PAUSE: usize = 16;

/// One life of a block, and one set of rights.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WholeId {
    seal: (usize, u64),
    /// The address of the whole. A block that exceeds the registrar's largest region has several.
    start: usize,
    access: Access,
}

impl WholeId {
    pub(super) fn new(seal: &Seal, start: usize, access: Access) -> Self {
        Self { seal: (ptr::from_ref(seal.word).addr(), seal.value), start, access }
    }

    /// The whole that an entry is a piece of. A piece has that address as its tag, and others 0.
    fn of(entry: &Share) -> Option<Self> {
        let Some(Witness::Tracked(seal)) = entry.witness() else { return None };
        (entry.tag() != 0).then(|| Self::new(seal, entry.tag(), entry.access()))
    }
}

#[derive(Default)]
struct PieceSums {
    /// The lengths of the pieces that are entries.
    bytes: usize,
    /// The bytes of new pieces that must come before the next try for the whole.
    pause: usize,
}

#[derive(Default)]
pub(super) struct Pieces(HashMap<WholeId, PieceSums>);

impl Pieces {
    pub(super) fn add(&mut self, entry: &Share) {
        if let Some(id) = WholeId::of(entry) {
            let (sums, len) = (self.0.entry(id).or_default(), entry.range().len());
            (sums.bytes, sums.pause) = (sums.bytes + len, sums.pause.saturating_sub(len));
        }
    }

    pub(super) fn remove(&mut self, entry: &Share) {
        if let Some(Entry::Occupied(mut sums)) = WholeId::of(entry).map(|id| self.0.entry(id)) {
            sums.get_mut().bytes -= entry.range().len();
            if sums.get().bytes == 0 {
                sums.remove();
            }
        }
    }

    /// Whether to try for a whole of `len` bytes, which takes pieces of at least `enough` bytes.
    pub(super) fn start_try(&mut self, id: WholeId, len: usize, enough: usize) -> bool {
        let Some(sums) = self.0.get_mut(&id) else { return enough == 0 };
        let is_due = sums.bytes >= enough && sums.pause == 0;
        if is_due {
            sums.pause = len / PAUSE;
        }
        is_due
    }
}
