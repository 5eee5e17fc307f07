//! The invariants of seats, lanes and hazards, and the tools that all checks share.

use super::client::Client;
use super::hazard::hazard_seat;
use super::shelf;
use crate::Result;
use crate::arena::format::{ClientId, Seat, Word};

/// Returns an error that says what is wrong, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($what:tt)+) => {
        if !$condition {
            return Err($crate::Error::new($crate::ErrorKind::Corrupt, format!($($what)+)));
        }
    };
}
pub(crate) use ensure;

pub(crate) fn check_clients(client: Client<'_>) -> Result<()> {
    // No arena has had half as many clients as there are numbers. Past the last, ids come again.
    let serials = client.header().census.serials.get();
    ensure!(serials < ClientId::SERIALS / 2, "the count of clients, {serials}, is false");
    for (index, seat) in client.seats().iter().enumerate() {
        let id = ClientId(seat.client.get());
        let is_known = || index < client.used_seats().len() && is_issued(client, id);
        ensure!(id.0 == 0 || id.seat() == index && is_known(), "seat {index} has a false client");
        let is_clear = || seat.has_device.get() | seat.protects_all.get() == 0;
        let is_right = || is_clear() && seat.dead_since.get() == 0 || seat.client.get() != 0;
        ensure!(comes_true(is_right), "seat {index} is empty, and has a client's marks");
    }
    for (index, lane) in client.lanes().iter().enumerate() {
        let id = ClientId(lane.client.get());
        // A client gives up its lanes before its seat.
        let is_known = || client.is_seated(id) && index < client.used_lanes().len();
        ensure!(id.0 == 0 || is_known() || lane.client.get() != id.0, "lane {index} has no client");
        let is_empty = |place: &Word| place.get() == 0 || place.get() & shelf::SEIZED != 0;
        let is_right =
            || lane.shelves.as_flattened().iter().all(is_empty) || lane.client.get() != 0;
        ensure!(comes_true(is_right), "lane {index} has no client, and keeps a block");
        check_hazards(client, &lane.hazards, |_| lane.client.get() != 0)?;
    }
    check_hazards(client, client.spare_hazards(), |index| (index as u64) < client.furthest_reach())
}

/// Checks that each hazard has a reader. One that no burial would find keeps its block for good.
fn check_hazards(
    client: Client<'_>,
    hazards: &[Word],
    is_found: impl Fn(usize) -> bool,
) -> Result<()> {
    for (index, hazard) in hazards.iter().enumerate() {
        let is_taken = |seat: &Seat| seat.client.get() != 0;
        let is_right = || match hazard.get() {
            0 => true,
            word => is_found(index) && client.seats().get(hazard_seat(word)).is_some_and(is_taken),
        };
        ensure!(comes_true(is_right), "the hold {:#x} has no reader", hazard.get());
    }
    Ok(())
}

/// Tries a check repeatedly. Clients go on without locks, so only what stays wrong is a fault.
pub(crate) fn comes_true(is_right: impl Fn() -> bool) -> bool {
    (0..1000).any(|_| is_right())
}

pub(crate) fn is_issued(client: Client<'_>, id: ClientId) -> bool {
    id.seat() < client.geometry.seats && id.serial() <= client.header().census.serials.get()
}

#[cfg(all(test, not(loom)))]
pub(crate) mod at_unlock {
    use std::cell::Cell;

    use crate::arena::shared::Guard;

    thread_local! {
        static PAUSED: Cell<bool> = const { Cell::new(false) };
    }

    /// Whether a unit test asserts the invariants of what `guard` is about to unlock.
    pub(crate) fn is_checked(guard: &Guard<'_>) -> bool {
        !PAUSED.get() && !guard.needs_repair() && !std::thread::panicking()
    }

    /// Runs `work` without those assertions, which are slow.
    pub(crate) fn unchecked<T>(work: impl FnOnce() -> T) -> T {
        let was_paused = PAUSED.replace(true);
        let outcome = work();
        PAUSED.set(was_paused);
        outcome
    }
}
