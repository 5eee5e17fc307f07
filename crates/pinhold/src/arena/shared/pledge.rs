//! Pledges, by which one of the clients that miss a key says that it will make the value.
//!
//! A pledge is a lease in a hash table whose buckets are the ends of the lanes. It is only a hint:
//! one that is lost, or is not seen, costs a value that is made twice.
//!
//! A client fills a place by an exchange, and then reads the bucket for another pledge for the key.
//! That is Dekker's pattern, so of two clients at least one sees the other, and withdraws.

use std::mem;
use std::time::{Duration, Instant};

use super::client::Client;
use super::segment::Segment;
use super::wait::Sleeper;
use crate::arena::format::{ClientId, LANE_PLEDGES, PledgePlace, hash};

/// A pledge lapses when a waiter has seen no heartbeat for this long.
const LEASE: Duration = Duration::from_secs(2);
/// How often a maker's process gives a heartbeat.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(250);
/// How often the lookout asks whether the maker has died.
const LOOKOUT_PERIOD: Duration = Duration::from_millis(20);

/// One pledge. It stands for as long as its place has its word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pledge {
    /// The number of its place, counted through all lanes.
    number: usize,
    /// The low half of the maker's id, above 32 bits of the key's hash that are never 0.
    word: u64,
}

/// What came of an attempt to pledge.
pub(crate) enum Pledged {
    Own(Pledge),
    /// Another pledge is for the key, or was a moment ago.
    Foreign(Pledge),
    /// The bucket is full of pledges for other keys.
    NoRoom,
}

impl Pledge {
    fn place(self, segment: &Segment) -> &PledgePlace {
        &segment.lanes()[self.number / LANE_PLEDGES].pledges[self.number % LANE_PLEDGES]
    }

    /// The pledge that is in a place, if there is such a place.
    fn at(segment: &Segment, number: usize) -> Option<Self> {
        let place = &segment.lanes().get(number / LANE_PLEDGES)?.pledges[number % LANE_PLEDGES];
        Some(Self { number, word: place.word.get() }).filter(|pledge| pledge.word != 0)
    }

    pub(crate) fn stands(self, segment: &Segment) -> bool {
        self.place(segment).word.get() == self.word
    }

    fn has_living_maker(self, segment: &Segment) -> bool {
        let half = ClientId(self.word >> 32);
        let seated = segment.seats().get(half.seat()).map(|seat| ClientId(seat.client.get()));
        seated.is_some_and(|id| id.0 as u32 == half.0 as u32 && segment.is_alive(id))
    }

    /// Ends the pledge if it stands, and wakes its waiters.
    pub(crate) fn end(self, segment: &Segment) {
        let place = self.place(segment);
        if place.word.replace(self.word, 0) {
            place.waiters.wake(&place.word, i32::MAX);
        }
    }

    /// Shows the waiters that the maker's process runs.
    pub(crate) fn beat(self, segment: &Segment) {
        if self.stands(segment) {
            let beats = &self.place(segment).beats;
            beats.set(beats.get().wrapping_add(1));
        }
    }

    /// Says for which other pledge the maker waits, if for any.
    pub(crate) fn set_awaited(self, segment: &Segment, other: Option<Self>) {
        if self.stands(segment) {
            self.place(segment).awaited.set(other.map_or(0, |other| other.number as u32 + 1));
        }
    }

    /// This pledge, the one for which its maker waits, and so on. The chain may be a ring.
    pub(crate) fn chain(self, segment: &Segment) -> impl Iterator<Item = Self> {
        let next = |pledge: &Self| {
            Self::at(segment, pledge.place(segment).awaited.get().checked_sub(1)? as usize)
        };
        std::iter::successors(Some(self), next)
    }
}

impl Client<'_> {
    /// Pledges to make the value of `key`, unless another has.
    pub(crate) fn pledge(self, key: &[u8]) -> Pledged {
        let (segment, hash) = (self.segment, hash(self.geometry.id, key));
        let Some(lane) = ((hash >> 32) as usize).checked_rem(self.geometry.lanes) else {
            return Pledged::NoRoom;
        };
        let (bucket, tag) = (lane * LANE_PLEDGES..(lane + 1) * LANE_PLEDGES, hash as u32 | 1);
        let word = self.id.0 << 32 | u64::from(tag);
        let standing = || bucket.clone().filter_map(|number| Pledge::at(segment, number));
        let rival = |own| standing().find(|it| it.word as u32 == tag && Some(*it) != own);
        let fill = || {
            let mut pledges = bucket.clone().map(|number| Pledge { number, word });
            pledges.find(|pledge| pledge.place(segment).word.fill(word))
        };
        if let Some(rival) = rival(None) {
            return Pledged::Foreign(rival);
        }
        let own = fill().or_else(|| {
            standing().filter(|it| !it.has_living_maker(segment)).for_each(|it| it.end(segment));
            fill()
        });
        match (own, rival(own)) {
            (Some(own), None) => {
                // A waiter may have watched an earlier pledge with this word in this place.
                own.beat(segment);
                own.set_awaited(segment, None);
                Pledged::Own(own)
            }
            (own, Some(rival)) => {
                own.inspect(|own| own.end(segment));
                Pledged::Foreign(rival)
            }
            (None, None) => Pledged::NoRoom,
        }
    }
}

/// One thread's wait for another's pledge.
pub(crate) struct Vigil<'a> {
    segment: &'a Segment,
    pub(crate) pledge: Pledge,
    sleeper: Sleeper<'a>,
    start: Instant,
    /// The count of heartbeats, and for how long it has stayed the same. Only this waiter's clock
    /// is used, so clients need not agree on the time.
    beats: u32,
    silence: Duration,
    /// Whether it is this waiter's turn to ask whether the maker lives.
    asks: bool,
}

impl<'a> Vigil<'a> {
    pub(crate) fn new(segment: &'a Segment, pledge: Pledge) -> Self {
        let place = pledge.place(segment);
        let (sleeper, beats) = (Sleeper::new(&place.waiters, LOOKOUT_PERIOD), place.beats.get());
        let (start, silence) = (Instant::now(), Duration::ZERO);
        Self { segment, pledge, sleeper, start, beats, silence, asks: true }
    }

    /// Sleeps for a moment, or else ends the pledge because its maker has died or is stopped.
    pub(crate) fn keep(&mut self) {
        let (pledge, place) = (self.pledge, self.pledge.place(self.segment));
        if self.silence >= LEASE || self.asks && !pledge.has_living_maker(self.segment) {
            return pledge.end(self.segment);
        }
        let waited = self.start.elapsed();
        self.asks = self.sleeper.sleep(&place.word, pledge.word, waited, HEARTBEAT);
        // A longer sleep means that this process was stopped too, perhaps along with the maker's.
        self.silence += (self.start.elapsed() - waited).min(HEARTBEAT);
        if mem::replace(&mut self.beats, place.beats.get()) != self.beats {
            self.silence = Duration::ZERO;
        }
    }
}
