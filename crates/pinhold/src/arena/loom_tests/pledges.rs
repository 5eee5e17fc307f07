//! Pledges for one key against each other.

use super::views::{KEY, get, new_entry};
use super::{Stage, race};
use crate::arena::format::hash;
use crate::arena::shared::{Client, Patience, Pledge, Pledged};

fn own(client: Client<'_>, key: &[u8]) -> Option<Pledge> {
    if let Pledged::Own(pledge) = client.pledge(key) { Some(pledge) } else { None }
}

/// A place that comes free meanwhile lets the two fill different places of the bucket.
#[test]
fn two_clients_never_both_become_the_maker() {
    let stage = Stage::new();
    let [one, other] = [0, 1].map(|index| stage.client(index));
    let lane = |key: &[u8]| (hash(one.geometry.id, key) >> 32) as usize % one.geometry.lanes;
    let neighbour = (0u32..).map(u32::to_le_bytes).find(|key| lane(key) == lane(KEY)).unwrap();
    let earlier = own(other, &neighbour).unwrap();
    stage.check(move || {
        let end_and_pledge = || {
            earlier.end(other.segment);
            own(other, KEY).is_some()
        };
        assert_ne!(race(move || own(one, KEY).is_some(), end_and_pledge), (true, true));
    });
}

#[test]
fn the_next_maker_finds_the_value_of_the_last() {
    let stage = Stage::new();
    let [last, next] = [0, 1].map(|index| stage.client(index));
    let (pledge, (_, entry)) = (own(last, KEY).unwrap(), new_entry(last));
    next.take_lane().unwrap();
    stage.check(move || {
        let store_and_end = || {
            last.lock_keys(Patience::Full).unwrap().insert(&entry, false).unwrap();
            pledge.end(last.segment);
        };
        let makes = move || own(next, KEY).is_some() && !get(next, false, |_| ());
        assert!(!race(makes, store_and_end).0, "the value is made twice");
    });
}

#[test]
fn a_maker_whose_pledge_has_lapsed_does_not_end_the_next() {
    let stage = Stage::new();
    let [stopped, waiter] = [0, 1].map(|index| stage.client(index));
    let lapsed = own(stopped, KEY).unwrap();
    stage.check(move || {
        let take_over = move || {
            lapsed.end(waiter.segment);
            own(waiter, KEY).expect("no other pledge stands")
        };
        assert!(race(take_over, || lapsed.end(stopped.segment)).0.stands(waiter.segment));
    });
}
