//! Checking every invariant of an arena, while its clients go on.

use super::heap::{Audit, check_lists};
use super::keys::Inventory;
use super::opened::Arena;
use super::shared::{Client, Pace, Patience, check_clients};
use crate::{Error, ErrorKind, Result};

impl Arena {
    /// Checks every invariant, and fails with [`ErrorKind::Corrupt`] at the first that is broken.
    ///
    /// What a killed client left half done is finished first, as any client would. The check holds
    /// locks for about a millisecond at a time. If others write in between, it passes over what they
    /// changed behind it, and does not verify the count of keys.
    ///
    /// If the arena has a disk, this reads all of that too, and verifies each value.
    pub fn check(&self) -> Result<()> {
        let client = self.member().client()?;
        let within = |part: String| {
            move |error: Error| match error.kind() {
                ErrorKind::Corrupt => Error::new(error.kind(), format!("in {part}: {error}")),
                _ => error,
            }
        };
        check_clients(client).map_err(within("the table of clients".into()))?;
        // A repair that fails is a fault of the keys, and not of the first sub-pool.
        client.lock_keys(Patience::Full).map(drop).map_err(within("the keys".into()))?;
        let (mut pace, mut inventory) = (Pace::default(), Inventory::default());
        for index in 0..client.geometry.sub_pools {
            let checked = check_sub_pool(client, index, &mut pace, &mut inventory);
            checked.map_err(within(format!("sub-pool {index}")))?;
        }
        inventory.check_keys(client, &mut pace).map_err(within("the keys".into()))?;
        self.disk.as_ref().map_or(Ok(()), |disk| disk.check())
    }
}

fn check_sub_pool(
    client: Client<'_>,
    index: usize,
    pace: &mut Pace,
    inventory: &mut Inventory,
) -> Result<()> {
    let mut audit = Audit::default();
    let lock = || Ok((client.lock_keys(Patience::Full)?, client.heap(index, Patience::Full)?));
    pace.run(lock, |(writer, heap)| {
        audit.step(heap, |spot, state| inventory.note(writer, spot.offset, state))
    })?;
    let rings = audit.rings();
    check_lists(&client.heap(index, Patience::Full)?, &rings)
}
