//! What a process keeps about the values that its threads have pledged to make.
//!
//! A maker runs the program's code, and so cannot show that it is not stopped. One thread gives the
//! heartbeats for all of them. It starts with the first pledge, and ends when there has been none
//! between two beats.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Mutex;
use std::{mem, thread};

use super::opened::Arena;
use super::shared::{HEARTBEAT, Pledge, Segment, Vigil};
use crate::runtime::background;
use crate::runtime::callback::say;
use crate::runtime::fork::{Generation, PerProcess};
use crate::sys::sync::lock;

const PULSE: &CStr = c"pinhold-pulse";
/// A longer cycle of makers that wait for each other is not found.
const LONGEST_CYCLE: usize = 1024;

#[derive(Default)]
struct Pulse {
    /// The pledges of this process, by their serial numbers.
    pledges: BTreeMap<u64, (Arena, Pledge)>,
    serials: u64,
    has_thread: bool,
    /// Whether a pledge was made since the last beat.
    is_in_use: bool,
}

static PULSE_OF_PROCESS: PerProcess<Mutex<Pulse>> = PerProcess::new();

/// A pledge as its thread knows it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Duty {
    arena_id: u64,
    pledge: Pledge,
    serial: u64,
    made_in: Generation,
}

thread_local! {
    // A child that is forked inside `make` inherits these, and so never waits for its parent.
    static DUTIES: RefCell<Vec<Duty>> = const { RefCell::new(Vec::new()) };
}

/// Keeps a pledge standing. Dropping it ends the pledge, unless a forked child does that.
pub(super) struct Maker<'a> {
    segment: &'a Segment,
    duty: Duty,
}

impl<'a> Maker<'a> {
    pub(super) fn new(arena: &'a Arena, pledge: Pledge) -> Self {
        background::stay_loaded();
        let mut pulse = lock(PULSE_OF_PROCESS.get());
        (pulse.serials, pulse.is_in_use) = (pulse.serials + 1, true);
        let serial = pulse.serials;
        pulse.pledges.insert(serial, (arena.clone(), pledge));
        let started = if pulse.has_thread { Ok(()) } else { background::spawn(PULSE, beat) };
        pulse.has_thread = started.is_ok();
        drop(pulse);
        let duty = Duty { arena_id: arena.id(), pledge, serial, made_in: Generation::current() };
        // A thread that is ending has no list. It then waits for itself if its `make` recurses.
        _ = DUTIES.try_with(|duties| duties.borrow_mut().push(duty));
        if let Err(error) = started {
            say!(Warn, "cannot start a thread, so a slow value may be made twice: {error}");
        }
        Self { segment: &arena.member().segment, duty }
    }
}

impl Drop for Maker<'_> {
    fn drop(&mut self) {
        _ = DUTIES.try_with(|duties| duties.borrow_mut().retain(|duty| *duty != self.duty));
        if self.duty.made_in.is_current() {
            self.duty.pledge.end(self.segment);
            lock(PULSE_OF_PROCESS.get()).pledges.remove(&self.duty.serial);
        }
    }
}

fn beat() {
    loop {
        thread::sleep(HEARTBEAT);
        let mut pulse = lock(PULSE_OF_PROCESS.get());
        pulse.pledges.values().for_each(|(arena, pledge)| pledge.beat(&arena.member().segment));
        if !mem::take(&mut pulse.is_in_use) && pulse.pledges.is_empty() {
            pulse.has_thread = false;
            return;
        }
    }
}

/// Keeps a vigil for a moment, unless the calling thread would wait for itself: directly, or through
/// makers that wait for each other. Says whether it did.
pub(super) fn wait_unless_circular(segment: &Segment, vigil: &mut Vigil<'_>) -> bool {
    let mut duties = DUTIES.try_with(|duties| duties.borrow().clone()).unwrap_or_default();
    duties.retain(|duty| duty.arena_id == segment.geometry.id);
    let announce = |awaited| {
        let own = duties.iter().filter(|duty| duty.made_in.is_current());
        own.for_each(|duty| duty.pledge.set_awaited(segment, awaited));
    };
    let mut chain = vigil.pledge.chain(segment).take(LONGEST_CYCLE);
    if !duties.is_empty() && chain.any(|pledge| duties.iter().any(|duty| duty.pledge == pledge)) {
        return false;
    }
    // Two makers may each miss the other's announcement once, but not while the other sleeps.
    announce(Some(vigil.pledge));
    vigil.keep();
    announce(None);
    true
}
