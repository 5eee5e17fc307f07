//! Listing the disk's keys, which the catalog does not have.
//!
//! The summaries give nearly all of them, with no read of a value. A pass over the catalog then finds
//! those that compaction or a put has moved meanwhile.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::catalog::{Digest, Listed};
use super::files;
use super::record::{HEAD_LEN, RecordHead, SegmentId};
use super::scan::heads_in;
use super::tier::Tier;
use crate::Result;
use crate::arena::backing::Listing;

/// A step reads this many entries of a summary.
const STEP: usize = 512;

pub(super) struct DiskKeys {
    tier: Arc<Tier>,
    /// The segments that are left, newest first.
    segments: Vec<(usize, SegmentId)>,
    summary: Vec<u8>,
    /// How much of `summary` was listed.
    listed: usize,
    /// The next table. A split moves keys only to a later one.
    table: usize,
    seen: HashSet<Digest>,
}

impl DiskKeys {
    pub(super) fn new(tier: Arc<Tier>) -> Self {
        let segments = tier.segments().into_iter().rev().collect();
        Self { tier, segments, summary: Vec::new(), listed: 0, table: 0, seen: HashSet::new() }
    }
}

impl Listing for DiskKeys {
    fn step(&mut self, keys: &mut Vec<Vec<u8>>) -> Result<bool> {
        let catalog = self.tier.catalog();
        if self.listed < self.summary.len() {
            for head in heads_in(&self.summary[self.listed..]).take(STEP) {
                self.listed += head.entry_len();
                let Some((key, digest)) = head.key.map(|it| (it, catalog.digest(it))) else {
                    continue;
                };
                if catalog.find(digest)?.is_some() && self.seen.insert(digest) {
                    keys.push(key.to_vec());
                }
            }
        } else if let Some((slot, id)) = self.segments.pop() {
            if catalog.annex.slots[slot].live.get() != 0 {
                (self.summary, self.listed) = (self.tier.summary(slot, id)?.bytes, 0);
            }
        } else if self.table < catalog.annex.directory.len() {
            for row in catalog.rows(self.table)? {
                if let Some(listed) = catalog.read(row)?
                    && self.seen.insert(listed.digest)
                {
                    keys.extend(self.tier.key_of(listed)?);
                }
            }
            self.table += 1;
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}

impl Tier {
    /// Reads a key from its record, unless it has been removed or the record is damaged.
    fn key_of<'a>(&'a self, mut listed: Listed<'a>) -> Result<Option<Vec<u8>>> {
        let catalog = self.catalog();
        loop {
            let mut bytes = vec![0; HEAD_LEN + listed.key_len];
            let mut read = || match self.values(listed.slot, listed.segment)? {
                Some(file) => files::read(&file, &mut bytes, listed.offset, 1),
                None => Ok(0),
            };
            read().map_err(|cause| self.folder.trouble("read", &cause))?;
            let key = RecordHead::read(&bytes, listed.segment).and_then(|head| head.key);
            if let Some(key) = key.filter(|key| catalog.digest(key) == listed.digest) {
                return Ok(Some(key.to_vec()));
            }
            match catalog.find(listed.digest)? {
                Some(now) if now.address() != listed.address() => listed = now,
                now => return Ok(now.map(|now| self.forget(&now, None)).and(None)),
            }
        }
    }
}

impl fmt::Debug for DiskKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DiskKeys").field("listed", &self.seen.len()).finish_non_exhaustive()
    }
}
