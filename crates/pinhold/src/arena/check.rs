//! Checking every invariant of an arena, while its clients go on.

use super::heap::{Keyed, check_sub_pool};
use super::keys::check_keys;
use super::opened::Arena;
use super::shared::{Patience, check_clients};
use crate::{Error, ErrorKind, Result};

impl Arena {
    /// Checks every invariant, and fails with [`ErrorKind::Corrupt`] at the first that is broken.
    ///
    /// What a killed client left half done is finished first, as any client would. Writers of keys
    /// wait while it runs, and so do allocations in the sub-pool that it has reached.
    pub fn check(&self) -> Result<()> {
        let client = self.member().client()?;
        let within = |part: String| {
            move |error: Error| match error.kind() {
                ErrorKind::Corrupt => Error::new(error.kind(), format!("in {part}: {error}")),
                _ => error,
            }
        };
        check_clients(client).map_err(within("the table of clients".into()))?;
        let writer = client.lock_keys(Patience::Full).map_err(within("the keys".into()))?;
        let mut keyed = Keyed::new();
        for index in 0..client.geometry.sub_pools {
            let heap = client.heap(index, Patience::Full);
            let checked = heap.and_then(|heap| check_sub_pool(client, &heap, &mut keyed));
            checked.map_err(within(format!("sub-pool {index}")))?;
        }
        check_keys(client, &writer, keyed).map_err(within("the keys".into()))
    }
}
