//! Models of closing an opening, and of views across a fork.

use std::rc::Rc;

use super::fork::{hand_down, lines_of};
use super::fork_count::{count_start_or_end, fork_under_way};
use super::tally::{Phase, Tally};
use crate::arena::loom_tests::{Bytes, Stage, protect, race};
use crate::runtime::model;

/// The last `Arena` and the last block are dropped at once.
fn closing_against_a_drop(has_record: bool, is_asymmetric: bool) {
    let (phase, tallies) = <(Rc<Phase>, Rc<[Tally; 2]>)>::default();
    phase.open(is_asymmetric);
    tallies[0].count_new(has_record.then_some(&tallies[1]));
    let member = Bytes::default();
    let drop_block = {
        let (phase, tallies, member) = (phase.clone(), tallies.clone(), member.clone());
        move || {
            let mut saw_closing = false;
            member.read();
            phase
                .count_drop(has_record.then_some(&tallies[1]), &tallies[0], |_| saw_closing = true);
            saw_closing
        }
    };
    let (saw_closing, has_ended) = race(drop_block, || {
        let sum = || tallies.iter().map(Tally::get).sum();
        phase.close(sum);
        (sum() == 0).then(|| member.write()).is_some()
    });
    assert!(saw_closing || has_ended, "nobody ends the opening");
}

#[test]
fn an_opening_ends_after_its_last_drop() {
    for (has_record, is_asymmetric) in [(true, true), (false, true), (true, false)] {
        model::check(move || closing_against_a_drop(has_record, is_asymmetric));
    }
}

#[test]
fn a_fork_copies_a_new_hazard_or_its_view_waits() {
    let stage = Stage::new();
    let parent = stage.client(0);
    protect(parent, 1, 0).set(0);
    stage.check(move || {
        let take_view = move || {
            protect(parent, 7, 0);
            fork_under_way().is_some()
        };
        let (waits, copied) = race(take_view, || {
            count_start_or_end();
            lines_of(parent)
        });
        assert!(waits || copied == [7]);
    });
}

#[test]
fn a_scan_sees_the_parents_hazard_or_the_childs_copy() {
    let stage = Stage::new();
    let [parent, heir, scanner] = [0, 1, 2].map(|index| stage.client(index));
    // The copy goes where the scan has already been.
    let [earlier, hazard] = [1, 7].map(|line| protect(parent, line, 0));
    earlier.set(0);
    stage.check(move || {
        let fork_and_drop = move || {
            hand_down(heir, Some(lines_of(parent))).unwrap();
            hazard.set(0);
        };
        assert!(race(fork_and_drop, || scanner.protected().contains(7)).1);
    });
}
