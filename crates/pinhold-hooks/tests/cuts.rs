//! The hooks' tables, without the functions that stand in front of the C library's.
#![allow(dead_code)]

#[path = "../../pinhold/src/witness/hooks/interface.rs"]
mod interface;
#[path = "../src/listeners.rs"]
mod listeners;
#[path = "../../pinhold/src/witness/ranges.rs"]
mod ranges;
#[path = "../../pinhold/src/witness/seal.rs"]
mod seal;
#[path = "../src/table.rs"]
mod table;
#[path = "../src/tracking.rs"]
mod tracking;

#[test]
fn a_vast_mapping_is_tracked_through_a_few_cuts_but_not_through_many() {
    const PIECE: usize = 2 << 20;
    for (start, len, lasts) in [(1 << 40, 4 << 30, false), (2 << 40, 256 << 20, true)] {
        let last_page = start + len - 4096..start + len;
        tracking::mapped(start..start + len, true);
        for (number, piece) in (start..).step_by(PIECE).take(100).enumerate() {
            let Some((_, seal)) = tracking::seal(&last_page) else {
                assert!(number > 4);
                break;
            };
            tracking::forget(&(piece..piece + PIECE));
            assert!(!seal.is_intact() && tracking::seal(&(piece..piece + 1)).is_none());
        }
        assert_eq!(tracking::seal(&last_page).is_some(), lasts);
    }
}
