//! The spare table, which has the hazards that fit no lane. Scans read it only up to its *reach*.
//!
//! A reader takes a spare hazard and then reads the reach. Whoever shortens the reach announces
//! that and then looks for hazards beyond it. All four are SeqCst, so one side sees the other.

use std::cell::Cell;

use super::segment::{Segment, first};
use crate::arena::format::Word;

/// How many spare hazards a reader tries before it brings more into use.
const PROBES: usize = 64;
/// How many spare hazards are brought into use at a time. A model can read only a few words.
const STEP: usize = if cfg!(loom) { 1 } else { 256 };

/// How much of the spare table is in use. The two bounds differ only while it is being shortened.
#[derive(Clone, Copy)]
struct Reach {
    /// Scans stop here, and no hazard lies beyond.
    scanned: u64,
    /// A reader that takes a hazard below this index need not extend the reach.
    granted: u64,
}

impl Reach {
    fn of(word: u64) -> Self {
        Self { scanned: word & 0xffff_ffff, granted: word >> 32 }
    }

    fn word(self) -> u64 {
        self.granted << 32 | self.scanned
    }
}

impl Segment {
    pub(super) fn reach(&self) -> u64 {
        Reach::of(self.header().hazards.reach.get()).scanned
    }

    /// How far a burial looks. A reader may have died with a hazard beyond a reach just shortened.
    pub(crate) fn furthest_reach(&self) -> u64 {
        self.reach().max(self.header().hazards.furthest.get())
    }

    /// Makes scans reach at least `count` spare hazards.
    fn extend_reach(&self, count: usize) {
        let word = &self.header().hazards.reach;
        loop {
            let seen = word.get();
            let reach = Reach::of(seen);
            let scanned = reach.scanned.max(count as u64);
            if reach.granted.min(reach.scanned) >= count as u64
                || word.replace(seen, Reach { scanned, granted: scanned }.word())
            {
                return;
            }
        }
    }

    /// Shortens the reach after a burst of views. The caller has the keys locked.
    pub(crate) fn shorten_reach(&self) {
        let word = &self.header().hazards.reach;
        let seen = word.get();
        let scanned = Reach::of(seen).scanned;
        let in_use = || {
            let last =
                first(self.spare_hazards(), scanned).iter().rposition(|hazard| hazard.get() != 0);
            last.map_or(0, |last| last as u64 + 1)
        };
        let granted = in_use() + 16 * STEP as u64;
        let trial = Reach { scanned, granted }.word();
        // A reader beyond `granted` is either seen by the second look, or spoils the trial.
        if granted < scanned / 2 && word.replace(seen, trial) && in_use() <= granted {
            self.header().hazards.furthest.raise(scanned);
            word.replace(trial, Reach { scanned: granted, granted }.word());
        }
    }

    /// Writes `word` into a free spare hazard. `cursor` remembers where the caller last found one.
    pub(super) fn take_spare(&self, word: u64, cursor: &Cell<usize>) -> Option<&Word> {
        let spare = self.spare_hazards();
        let reach = first(spare, Reach::of(self.header().hazards.reach.get()).granted).len();
        let nearby = (0..PROBES.min(reach)).map(|step| (cursor.get() + step) % reach);
        // Scans must cover a hazard before it is taken, or its reader's burial could miss it.
        let further = (reach..spare.len()).chain(0..reach).inspect(|index| {
            if index.is_multiple_of(STEP) || *index == reach {
                self.extend_reach((index + 1).next_multiple_of(STEP).min(spare.len()));
            }
        });
        let index = nearby.chain(further).find(|&index| spare[index].fill(word))?;
        // The reach may have been shortened meanwhile.
        self.extend_reach(index + 1);
        cursor.set(index + 1);
        Some(&spare[index])
    }
}
