//! Whatever the metadata says, a client neither crashes nor hangs.
//!
//! Scripts run alone: a process that another test spawns keeps their clients alive for a moment.

use std::os::unix::fs::FileExt;

use pinhold::{Arena, ErrorKind};
use pinhold_testkit::alone;

use crate::fixture::unpack;
use crate::script;
use crate::support::*;

/// `ARENA_DAMAGES` sets the number of rounds.
#[test]
fn no_damage_crashes_or_hangs_a_client() {
    alone(|| {
        let rounds = std::env::var("ARENA_DAMAGES").map_or(800, |set| set.parse().unwrap());
        let (_folder, file) = unpack();
        let is_noticed = |&round: &u64| {
            println!("round {round}");
            let mut random = Random(round);
            let steps = Vec::from_iter((0..16 << random.below(6)).map(|_| random.bits() as u8));
            script::run(&file, &steps)
        };
        let found = (0..rounds).filter(is_noticed).count() as u64;
        assert!(found > rounds / 4, "`check` noticed only {found}");
    });
}

/// `found.hex` has one script on each line.
#[test]
fn the_scripts_that_the_fuzzer_has_failed_on_pass() {
    alone(|| {
        let (_folder, file) = unpack();
        for line in include_str!("found.hex").lines() {
            println!("{line}");
            let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
            script::run(&file, &Vec::from_iter((0..line.len()).step_by(2).map(byte)));
        }
    });
}

#[test]
fn check_names_what_is_broken() {
    // The offsets are those of the fixture's tables, as docs/arena-format.md works them out.
    const SUB_POOL: u64 = 8192;
    const LAST_LANE: u64 = 45056;
    const FIRST_PAGE: u64 = 49152 + 32 * 32;
    const DIRECTORY: u64 = 57344;
    const HOLDS: u64 = DIRECTORY + 4 * 128;
    const SEATS: u64 = HOLDS + 8 * 1024;
    for (offset, value, words) in [
        (392, 7, "counts 7"),
        (SUB_POOL + 64, u64::MAX, "the bit of bin 0"),
        (SUB_POOL + 128 + 4 * 254, 40, "the bit of bin 254"),
        (FIRST_PAGE, 15 << 60, "unknown state"),
        (FIRST_PAGE + 8, 1 << 63, "does not match its slots"),
        (FIRST_PAGE + 16, 9999, "false length"),
        (SUB_POOL + 2176, 0, "false record"),
        (LAST_LANE + 256, 3000 << 16, "has no reader"),
        (LAST_LANE + 384, 200_000, "keeps a block"),
        (DIRECTORY + 4 * 100, 40, "table 100 is out of place"),
        (HOLDS + 8 * 1000, 3000 << 16, "has no reader"),
        (SEATS + 32 * 9 + 24, 1 << 32 | 1, "seat 9 is empty"),
    ] {
        let (_folder, file) = unpack();
        file.write_all_at(&u64::to_ne_bytes(value), offset).unwrap();
        assert_fails(Arena::from_fd(&file).unwrap().check(), ErrorKind::Corrupt, words);
    }
}
