//! Claims and shelves against whatever takes their blocks back.

use super::{Bytes, Stage, allocate, allocate_as, protect, race};
use crate::arena::format::{BlockState, Kind, PAGE};
use crate::arena::heap::{Spot, slab_line};
use crate::arena::shared::{Client, Patience, shelf};

/// Two lengths whose slabs have only a few slots.
const IN_SLABS: [usize; 2] = [4600, 5100];

fn exported() -> BlockState {
    Kind::Exported.with(1)
}

/// Claims a slot as a client does that has given up on the sub-pool's lock.
fn claim_without_the_lock(client: Client<'_>, spot: Spot<'_>) -> bool {
    let hazard = protect(client, slab_line(spot.slab.unwrap()), 0);
    let win = |spot: Spot<'_>| spot.record.change(exported(), client.id.owns());
    client.with_slab_kept(spot, hazard, |spot| spot.is_some_and(win))
}

/// Claims a slot and frees it. If the slab ends, a user's bytes then look like the export's record.
fn claim_free_and_forge(client: Client<'_>, spot: Spot<'_>) -> bool {
    let has_won = spot.record.change(exported(), client.id.owns());
    if has_won {
        assert!(client.free(spot.offset, client.id.owns()).unwrap());
        if client.pages()[spot.slab.unwrap() as usize].record.state().kind() != Kind::Frozen {
            spot.record.set_state(exported());
        }
    }
    has_won
}

#[test]
fn a_claim_never_takes_a_users_bytes_for_a_record() {
    let stage = Stage::new();
    let (claimer, rival) = (stage.client(0), stage.client(1));
    let spot = allocate_as(rival, IN_SLABS[0], exported());
    protect(claimer, 1, 0).set(0);
    stage.check(move || {
        let won = race(
            move || claim_without_the_lock(claimer, spot),
            || claim_free_and_forge(rival, spot),
        );
        assert_ne!(won.0, won.1, "exactly one claim wins");
    });
}

#[test]
fn the_end_of_another_slab_does_not_clear_a_claims_mark() {
    let stage = Stage::new();
    let (claimer, rival) = (stage.client(0), stage.client(1));
    let (spot, other) = (allocate_as(rival, IN_SLABS[0], exported()), allocate(rival, IN_SLABS[1]));
    protect(claimer, 1, 0).set(0);
    // An earlier claim has left its mark.
    rival.sub_pools()[0].slab_hazards.set(1);
    stage.check(move || {
        let end_both = || {
            assert!(rival.free(other.offset, rival.id.owns()).unwrap());
            claim_free_and_forge(rival, spot)
        };
        let won = race(move || claim_without_the_lock(claimer, spot), end_both);
        assert_ne!(won.0, won.1, "exactly one claim wins");
    });
}

#[test]
fn an_export_is_claimed_or_expires_but_not_both() {
    let stage = Stage::new();
    let (claimer, sweeper) = (stage.client(0), stage.client(1));
    let spot = allocate_as(sweeper, PAGE, exported());
    sweeper.sub_pools()[0].tickets.0.bump();
    stage.check(move || {
        let win = move |spot: Spot<'_>| spot.record.change(exported(), claimer.id.owns());
        let claim = move || {
            claimer.with_true_spot(
                spot.offset,
                |_| unreachable!(),
                |spot| Ok(spot.is_some_and(win)),
            )
        };
        let (won, ()) =
            race(claim, || sweeper.heap(0, Patience::Full).unwrap().sweep(true).unwrap());
        let expected = if won.unwrap() { claimer.id.owns() } else { BlockState::FREE };
        assert_eq!(spot.record.state(), expected);
    });
}

#[test]
fn an_idle_block_goes_to_its_thread_or_to_a_seizer() {
    let stage = Stage::new();
    let place = &stage.segment.lanes()[0].shelves[0][0];
    stage.check(move || {
        let bytes = Bytes::default();
        let own = bytes.clone();
        let drop_and_allocate = move || {
            own.write();
            assert!(shelf::put(place, PAGE));
            shelf::take(place).inspect(|_| own.write())
        };
        let seize = || {
            let word = Some(place.get()).filter(|&word| word != 0)?;
            shelf::seize(place, word, || bytes.write())
        };
        let (taken, seized) = race(drop_and_allocate, seize);
        assert_ne!(taken.is_some(), seized.is_some());
        assert_eq!(place.get(), 0);
    });
}
