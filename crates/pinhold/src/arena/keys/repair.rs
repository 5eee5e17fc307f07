//! Locking the keys, and finishing the work of a writer that died.

use super::entry::Entry;
use super::index::{TAG_MASK, slot_line};
use super::write::LockedKeys;
use crate::Result;
use crate::arena::format::{BlockState, Kind, LINE, PAGE};
use crate::arena::shared::{Client, Patience};

impl<'a> Client<'a> {
    /// Locks the keys, and repairs them if their last writer died.
    pub(crate) fn lock_keys(self, patience: Patience) -> Result<LockedKeys<'a>> {
        let head = &self.segment.header().writer;
        let writer = LockedKeys {
            client: self,
            head,
            guard: self.lock(&head.lock, &head.waiters, patience)?,
        };
        if writer.guard.needs_repair() {
            writer.repair(patience)?;
        }
        Ok(writer)
    }
}

impl LockedKeys<'_> {
    /// Derives the rest from the index. If this is cut short, the next repair starts again.
    #[cold]
    fn repair(&self, patience: Patience) -> Result<()> {
        let (client, depth) = (self.client, self.client.depth());
        client.reshape(depth);
        let (mut lines, mut tables) = (Vec::new(), Vec::new());
        for number in client.table_numbers() {
            tables.push(client.directory()[number].get() as usize * PAGE);
            for slot in client.table_at(number)?.as_flattened() {
                match slot.get() {
                    0 => {}
                    // A split had copied the slot, and had not yet cleared it here.
                    word if client.table_number(word & TAG_MASK, depth) != number => slot.set(0),
                    word => lines.push(slot_line(word)),
                }
            }
        }
        lines.sort_unstable();
        tables.sort_unstable();
        self.head.entries.set(lines.len() as u64);

        let (mut strays, mut stray_tables) = (Vec::new(), Vec::new());
        for sub_pool in 0..client.geometry.sub_pools {
            client.heap(sub_pool, patience)?.each_block(|spot, state| match state.kind() {
                Kind::Keyed => {
                    let has_key =
                        spot.bytes().contains(&(state.detail() as usize).wrapping_mul(LINE));
                    if has_key && lines.binary_search(&state.detail()).is_err() {
                        strays.push(state.detail());
                    }
                }
                Kind::Index if tables.binary_search(&spot.offset).is_err() => {
                    stray_tables.push(spot.offset);
                }
                _ => {}
            })?;
        }
        self.head.retired.set(0);
        self.head.retired_weight.set(0);
        for line in strays {
            self.retire(&Entry::at(client.segment, line)?);
        }
        for offset in stray_tables {
            client.free(offset, BlockState::INDEX)?;
        }
        self.guard.set_needs_repair(false);
        Ok(())
    }
}
