//! Reading values from the disk into the arena, with no lock of the disk.
//!
//! A record may be moved and its file deleted during the read. So a record that fails its sums is
//! damaged only if the catalog still names it afterwards.

use std::io;

use super::catalog::Listed;
use super::reader::{Errand, PIECE_LEN, Piece};
use super::record::{HEAD_LEN, RecordHead, sum_of};
use super::tier::Tier;
use crate::arena::backing::Receipt;
use crate::arena::block::Block;
use crate::arena::store::is_kept;
use crate::arena::view::View;
use crate::{Error, Result};

/// The catalog's buckets are prefetched this many keys ahead.
const AHEAD: usize = 4;

/// One value that is being read.
struct Wanted<'a> {
    /// Its place among the caller's keys.
    at: usize,
    listed: Listed<'a>,
    /// The bytes of the record that were asked for, and those that have arrived.
    asked: usize,
    arrived: usize,
    block: Option<Block>,
    /// The value's sum, once a whole head has told it.
    sum: Option<u64>,
    /// Whether its bytes are missing or wrong.
    is_bad: bool,
}

impl Wanted<'_> {
    fn head_len(&self) -> usize {
        HEAD_LEN + self.listed.key_len
    }

    fn len(&self) -> usize {
        self.head_len() + self.listed.value_len
    }
}

/// One round of reads.
struct Fetch<'a, 'b> {
    tier: &'a Tier,
    keys: &'b [&'b [u8]],
    views: &'b mut [Option<View>],
    wanted: Vec<Wanted<'a>>,
    /// The first of `wanted` that may have a piece to ask for.
    next: usize,
    in_flight: usize,
    error: Option<Error>,
}

impl Tier {
    pub(super) fn fetch(&self, keys: &[&[u8]], views: &mut [Option<View>]) -> Result<()> {
        let catalog = self.catalog();
        let mut missing = Vec::from_iter((0..keys.len()).filter(|&at| views[at].is_none()));
        loop {
            let mut wanted = Vec::with_capacity(missing.len());
            let digests = Vec::from_iter(missing.iter().map(|&at| catalog.digest(keys[at])));
            digests.iter().take(AHEAD).for_each(|&digest| catalog.prefetch(digest));
            for (nth, at) in missing.drain(..).enumerate() {
                digests.get(nth + AHEAD).inspect(|&&digest| catalog.prefetch(digest));
                wanted.extend(catalog.find(digests[nth])?.map(|listed| Wanted {
                    at,
                    listed,
                    asked: 0,
                    arrived: 0,
                    block: None,
                    sum: None,
                    is_bad: false,
                }));
            }
            let Some(longest) = wanted.iter().map(Wanted::len).max() else { return Ok(()) };
            let is_batch = wanted.len() > 1 || longest > PIECE_LEN;
            let mut fetch =
                Fetch { tier: self, keys, views, wanted, next: 0, in_flight: 0, error: None };
            self.run(longest.min(PIECE_LEN), is_batch, &mut fetch)?;
            let Fetch { wanted, error, .. } = fetch;
            error.map_or(Ok(()), Err)?;
            for Wanted { at, listed, is_bad, .. } in
                wanted.into_iter().filter(|it| views[it.at].is_none())
            {
                if is_bad && catalog.find_at(listed.digest, listed.address())?.is_some() {
                    self.forget(&listed, Some(keys[at]));
                } else {
                    missing.push(at);
                }
            }
        }
    }

    /// Turns a value that was read into a view: of a new entry, or else of a frozen block.
    fn view_of(&self, key: &[u8], listed: &Listed<'_>, mut block: Block) -> Result<View> {
        let len = listed.value_len;
        if self.admits(listed.row, len, true) {
            let Listed { digest, segment, location, .. } = *listed;
            let receipt =
                Receipt { digest: digest.0, segment: segment.number, location: location.0 };
            let mut has_entered = false;
            let view = self.memory.store_and_view(Some(&|| self.still_has(&receipt)), |terms| {
                has_entered = is_kept(self.memory.enter(key, &block, len, terms));
                Ok(has_entered)
            });
            if has_entered {
                block.disown();
                return view.map(|view| view.expect("the value was stored"));
            }
        }
        block.shorten(len);
        Ok(block.freeze()?)
    }
}

impl Fetch<'_, '_> {
    fn take(&mut self, number: usize, piece: &Piece, mut bytes: &[u8]) -> Result<()> {
        let wanted = &mut self.wanted[number];
        let (listed, key) = (wanted.listed, self.keys[wanted.at]);
        wanted.is_bad |= bytes.len() < piece.bytes.len();
        let start = (piece.bytes.start - listed.offset).checked_sub(wanted.head_len());
        if start.is_none() && !wanted.is_bad {
            let is_it = |head: &RecordHead<'_>| {
                (head.offset, head.key, head.value_len)
                    == (listed.offset, Some(key), listed.value_len)
            };
            wanted.sum =
                RecordHead::read(bytes, listed.segment).filter(is_it).map(|it| it.value_sum);
            wanted.is_bad = wanted.sum.is_none();
            bytes = &bytes[wanted.head_len()..];
        }
        if wanted.is_bad {
            return Ok(());
        }
        let block = wanted.block.take();
        let mut block =
            block.map_or_else(|| self.tier.memory.alloc_value(key, listed.value_len, None), Ok)?;
        block[start.unwrap_or(0)..][..bytes.len()].copy_from_slice(bytes);
        wanted.arrived += piece.bytes.len();
        if wanted.arrived < wanted.len() {
            wanted.block = Some(block);
        } else if wanted.sum == Some(sum_of(&block[..listed.value_len])) {
            self.views[wanted.at] = Some(self.tier.view_of(key, &listed, block)?);
        } else {
            wanted.is_bad = true;
        }
        Ok(())
    }
}

impl Errand for Fetch<'_, '_> {
    fn next(&mut self) -> Option<(usize, Piece)> {
        while self.error.is_none() && self.in_flight < self.tier.descriptors {
            let wanted = self.wanted.get_mut(self.next)?;
            if wanted.is_bad || wanted.asked == wanted.len() {
                self.next += 1;
                continue;
            }
            let Listed { slot, segment, offset, .. } = wanted.listed;
            let is_settled = offset < self.tier.catalog().annex.slots[slot].settled().0;
            match self.tier.to_read(slot, segment, is_settled) {
                Ok(Some((file, align))) => {
                    let start = offset + wanted.asked;
                    self.in_flight += 1;
                    wanted.asked = wanted.len().min(wanted.asked + PIECE_LEN);
                    return Some((
                        self.next,
                        Piece { file, align, bytes: start..offset + wanted.asked },
                    ));
                }
                Ok(None) => wanted.is_bad = true,
                Err(cause) => self.error = Some(self.tier.folder.trouble("read", &cause)),
            }
        }
        None
    }

    fn arrived(&mut self, number: usize, piece: &Piece, bytes: io::Result<&[u8]>) {
        self.in_flight -= 1;
        let outcome = match bytes {
            _ if self.error.is_some() => return,
            Ok(bytes) => self.take(number, piece, bytes),
            // The next round reads the value in the plain way.
            Err(cause) if piece.align > 1 && cause.raw_os_error() == Some(libc::EINVAL) => {
                return self.tier.refuse_direct();
            }
            Err(cause) => Err(self.tier.folder.trouble("read", &cause)),
        };
        self.error = outcome.err();
    }
}
