//! The spare table, which has the hazards that fit no lane. Scans read it only up to its *reach*.
//!
//! A reader takes a spare hazard and then reads the reach. Whoever shortens the reach announces
//! that and then looks for hazards beyond it. All four are SeqCst, so one side sees the other.

use super::segment::{Segment, first};

/// The reach is a multiple of this. A model can read only a few words.
const STEP: usize = if cfg!(loom) { 1 } else { 256 };
/// How many spare hazards are read to estimate how many are taken.
const SAMPLES: usize = 32;

/// How much of the spare table is in use. After a burst of views `granted` falls first, which
/// moves new hazards to the start of the table, and `scanned` follows as the old ones go.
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

    /// How many spare hazards readers may use as the reach is now.
    #[inline(always)]
    pub(super) fn granted(&self) -> usize {
        let reach = Reach::of(self.header().hazards.reach.get());
        first(self.spare_hazards(), reach.granted.min(reach.scanned)).len()
    }

    /// Makes scans reach at least `count` spare hazards.
    #[inline(always)]
    pub(super) fn extend_reach(&self, count: usize) {
        let (word, count) = (&self.header().hazards.reach, count as u64);
        loop {
            let seen = word.get();
            let Reach { scanned, granted } = Reach::of(seen);
            if granted.min(scanned) >= count
                || word.replace(seen, Reach { scanned: scanned.max(count), granted: count }.word())
            {
                return;
            }
        }
    }

    /// Grants about a quarter more than `granted`, so that the part in use has free places.
    pub(super) fn grant_more(&self, granted: usize) {
        let more = (granted + granted / 4 + 1).next_multiple_of(STEP);
        self.extend_reach(more.min(self.spare_hazards().len()));
    }

    /// How much to grant, if the reach is far longer than the present views need and could shrink.
    fn shorter_grant(&self, reach: Reach) -> Option<u64> {
        let spare = first(self.spare_hazards(), reach.scanned);
        if spare.len() < 2 * STEP {
            return None;
        }
        let stride = (spare.len() / SAMPLES) | 1;
        let taken = spare.iter().step_by(stride).filter(|hazard| hazard.get() != 0).count();
        let wanted = (2 * taken * stride + 1).next_multiple_of(STEP) as u64;
        let ends_free = || spare.iter().rev().take(STEP).all(|hazard| hazard.get() == 0);
        let helps = wanted <= reach.scanned / 2 && (wanted < reach.granted || ends_free());
        helps.then(|| wanted.min(reach.granted))
    }

    /// Whether [`Segment::shorten_reach`] would do something. The answer takes constant time.
    pub(crate) fn is_reach_too_long(&self) -> bool {
        self.shorter_grant(Reach::of(self.header().hazards.reach.get())).is_some()
    }

    /// Shortens the reach after a burst of views. The caller has the keys locked.
    pub(crate) fn shorten_reach(&self) {
        let head = &self.header().hazards;
        let seen = head.reach.get();
        let Some(granted) = self.shorter_grant(Reach::of(seen)) else { return };
        let scanned = Reach::of(seen).scanned;
        let trial = Reach { scanned, granted }.word();
        if !head.reach.replace(seen, trial) {
            return;
        }
        // The table is sparse, so its groups are full only by marks that the first release left.
        self.full_groups().unmark_all();
        // A reader beyond `granted` is either seen by this look, or spoils the trial.
        let last = first(self.spare_hazards(), scanned).iter().rposition(|it| it.get() != 0);
        let needed = granted.max(last.map_or(0, |last| (last + 1).next_multiple_of(STEP) as u64));
        if needed < scanned {
            head.furthest.raise(scanned);
            head.reach.replace(trial, Reach { scanned: needed, granted }.word());
        }
    }
}
