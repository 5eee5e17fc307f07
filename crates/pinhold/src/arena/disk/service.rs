//! The disk tier as an arena calls it.

use std::path::Path;
use std::sync::Arc;

use super::listing::DiskKeys;
use super::syncer::Syncer;
use super::tier::Tier;
use crate::Result;
use crate::arena::backing::{Backing, DiskStats, Listing, Receipt, Written};
use crate::arena::opened::Arena;
use crate::arena::shared::Patience;
use crate::arena::view::View;

struct Service(Syncer);

/// The client of the tier's memory, with the disk under it.
pub(super) fn serve(tier: Tier) -> Arena {
    let mut arena = tier.memory.clone();
    arena.disk = Some(Arc::new(Service(Syncer::new(tier))));
    arena
}

impl Backing for Service {
    fn folder(&self) -> &Path {
        &self.0.tier.settings.path
    }

    fn evicts(&self) -> bool {
        self.0.tier.settings.evicts
    }

    fn read(&self, keys: &[&[u8]], views: &mut [Option<View>]) -> Result<()> {
        self.0.tier.fetch(keys, views)
    }

    fn value_len(&self, key: &[u8]) -> Result<Option<usize>> {
        let catalog = self.0.tier.catalog();
        Ok(catalog.find(catalog.digest(key))?.map(|listed| listed.value_len))
    }

    fn write(
        &self,
        key: &[u8],
        value: &[u8],
        replace: bool,
        spared: Option<&[u8]>,
    ) -> Result<Written> {
        self.0.tier.put(key, value, replace, spared).inspect(|_| self.0.after_change())
    }

    fn is_current(&self, receipt: &Receipt) -> bool {
        self.0.tier.still_has(receipt)
    }

    fn remove(&self, key: &[u8]) -> Result<bool> {
        self.0.tier.remove_key(key).inspect(|_| self.0.after_change())
    }

    fn key_count(&self) -> Result<usize> {
        let header = self.0.tier.catalog().annex.header;
        // A writer that died in a commit may have left the count one off.
        let is_open = header.journal.len.get() != 0;
        let _locked = is_open.then(|| self.0.tier.lock_log(Patience::Full)).transpose()?;
        Ok(header.log.keys.get() as usize)
    }

    fn listing(&self) -> Box<dyn Listing> {
        Box::new(DiskKeys::new(self.0.tier.clone()))
    }

    fn flush(&self) -> Result<()> {
        self.0.tier.keeper(Patience::Full)?.checkpoint()
    }

    fn compact(&self) -> Result<()> {
        let keeper = self.0.tier.keeper(Patience::Full)?;
        self.0
            .tier
            .segments()
            .into_iter()
            .try_for_each(|(slot, _)| keeper.compact_if_cheap(slot).map(drop))
    }

    fn check(&self) -> Result<()> {
        self.0.tier.verify()
    }

    fn counts(&self) -> (usize, u64) {
        self.0.tier.catalog().counts()
    }

    fn stats(&self) -> DiskStats {
        self.0.tier.catalog().stats(self.0.tier.ways_to_read())
    }
}
