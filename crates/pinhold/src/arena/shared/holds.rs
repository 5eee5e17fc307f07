//! Holds: a word for each view, which names the reader and the line that it reads.
//!
//! A reader takes a hold and then checks that what it wants is still there. Whoever frees makes it
//! unreachable and then scans the holds. Both sides are SeqCst, so one of them sees the other.

use std::cell::Cell;

use super::Client;
use super::lock::Patience;
use super::segment::{Segment, first};
use crate::arena::format::LINE_BITS;
use crate::arena::format::cell::Word;
use crate::arena::format::layout::LANE_HOLDS;
use crate::arena::format::state::ClientId;
use crate::runtime::barrier;
use crate::{Error, ErrorKind, Result};

/// How many spare holds a reader tries before it brings more into use.
const PROBES: usize = 64;
/// How many it then brings.
const STEP: usize = 256;

/// Added to the line of a frozen block. A lookup may briefly hold a line that has stopped being an
/// entry, and that must not keep the block's last view from freeing it.
pub(crate) const FROZEN: u64 = 1 << LINE_BITS;

/// The word of a hold. It is never 0, because line 0 is the header.
#[inline(always)]
pub(crate) fn hold_word(reader: ClientId, line: u64) -> u64 {
    line << ClientId::SEAT_BITS | reader.seat() as u64
}

pub(crate) fn held_line(word: u64) -> u64 {
    word >> ClientId::SEAT_BITS
}

/// The reader's seat.
pub(crate) fn held_by(word: u64) -> usize {
    ClientId(word).seat()
}

/// How much of the spare table is in use. The two differ only while it is being cut back.
#[derive(Clone, Copy)]
struct Reach {
    /// No hold lies beyond this.
    scanned: u64,
    /// A reader that takes a hold below this need not tell anybody.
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

/// The lines that were held at some moment of a scan.
pub(crate) enum Held {
    /// In order.
    Lines(Vec<u64>),
    /// Some client holds everything, until its burial.
    Everything,
    /// Forks kept spoiling the scan.
    Unknown,
}

impl Held {
    pub(crate) fn contains(&self, line: u64) -> bool {
        match self {
            Self::Lines(lines) => lines.binary_search(&line).is_ok(),
            Self::Everything | Self::Unknown => true,
        }
    }
}

impl Segment {
    /// Every hold that is taken, with its word.
    pub(crate) fn holds(&self) -> impl Iterator<Item = (&Word, u64)> {
        self.holds_within(self.reach())
    }

    fn reach(&self) -> u64 {
        Reach::of(self.header().holds.reach.get()).scanned
    }

    fn holds_within(&self, reach: u64) -> impl Iterator<Item = (&Word, u64)> {
        let spare = first(self.spare_holds(), reach);
        let all = self.used_lanes().iter().flat_map(|lane| &lane.holds).chain(spare);
        all.map(|hold| (hold, hold.get())).filter(|&(_, word)| word != 0)
    }

    pub(crate) fn holds_of(&self, id: ClientId) -> impl Iterator<Item = (&Word, u64)> {
        self.holds().filter(move |&(_, word)| held_by(word) == id.seat())
    }

    /// A reader may have died with a hold that it took just as the reach was cut back.
    pub(crate) fn furthest_reach(&self) -> u64 {
        self.reach().max(self.header().holds.furthest.get())
    }

    pub(crate) fn drop_holds_of(&self, seat: usize) {
        let holds = self.holds_within(self.furthest_reach());
        holds.filter(|&(_, word)| held_by(word) == seat).for_each(|(hold, _)| hold.set(0));
    }

    /// About how many words a scan reads.
    pub(crate) fn scan_len(&self) -> usize {
        self.used_lanes().len() * LANE_HOLDS + self.used_seats().len() + self.reach() as usize
    }

    /// What is held, of all that was unreachable before this call.
    pub(crate) fn held(&self) -> Held {
        self.held_among(|_| true)
    }

    /// The same, but only of the lines that are `wanted`.
    pub(crate) fn held_among(&self, wanted: impl Fn(&u64) -> bool) -> Held {
        barrier::full();
        let copies = &self.header().holds.copies;
        // A scan could pass a forked child's copy before it is made, and reach the parent's hold
        // after it is dropped. The count changes between the two.
        for _ in 0..64 {
            let before = copies.get();
            let mut lines: Vec<u64> =
                self.holds().map(|(_, word)| held_line(word)).filter(&wanted).collect();
            if self.used_seats().iter().any(|seat| seat.holds_all.get() != 0) {
                return Held::Everything;
            }
            if copies.get() == before {
                lines.sort_unstable();
                return Held::Lines(lines);
            }
        }
        Held::Unknown
    }

    /// Makes scans reach at least `count` spare holds.
    fn extend_reach(&self, count: usize) {
        let word = &self.header().holds.reach;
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

    /// Cuts the reach back after a burst of views. The caller has the lock of the keys.
    pub(crate) fn shorten_reach(&self) {
        let word = &self.header().holds.reach;
        let seen = word.get();
        let scanned = Reach::of(seen).scanned;
        let in_use = || {
            let last = first(self.spare_holds(), scanned).iter().rposition(|hold| hold.get() != 0);
            last.map_or(0, |last| last as u64 + 1)
        };
        let granted = in_use() + 16 * STEP as u64;
        let trial = Reach { scanned, granted }.word();
        // A reader beyond `granted` is either seen by the second look, or spoils the trial.
        if granted < scanned / 2 && word.replace(seen, trial) && in_use() <= granted {
            self.header().holds.furthest.raise(scanned);
            word.replace(trial, Reach { scanned: granted, granted }.word());
        }
    }
}

impl<'a> Client<'a> {
    /// Takes a spare hold on `line`. `cursor` remembers where the caller last found one.
    pub(crate) fn spare_hold(self, line: u64, cursor: &Cell<usize>) -> Result<&'a Word> {
        let spare = self.segment.spare_holds();
        let take = |index: &usize| {
            spare[*index].get() == 0 && spare[*index].replace(0, hold_word(self.id, line))
        };
        let reach = first(spare, Reach::of(self.header().holds.reach.get()).granted).len();
        let nearby = (0..PROBES.min(reach)).map(|step| (cursor.get() + step) % reach);
        // Scans must cover a hold before it is taken, or its taker's burial could miss it.
        let further = (reach..spare.len()).chain(0..reach).inspect(|index| {
            if index % STEP == 0 || *index == reach {
                self.extend_reach((index + 1).next_multiple_of(STEP).min(spare.len()));
            }
        });
        let found = nearby.chain(further).find(take).or_else(|| {
            self.bury_dead(Patience::Brief).ok()?;
            (0..spare.len()).find(take)
        });
        let index = found.ok_or_else(|| {
            let message = format!(
                "cannot read from the arena: its clients have all the {} views that it takes. \
                 Drop some, or create the arena with a larger `max_views`.",
                spare.len()
            );
            Error::new(ErrorKind::Exhausted, message)
        })?;
        // The reach may have been cut back meanwhile.
        self.extend_reach(index + 1);
        cursor.set(index + 1);
        Ok(&spare[index])
    }
}
