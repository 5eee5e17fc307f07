//! Who is in the arena: joining, leaving, and burying dead clients.
//!
//! A client is alive while it keeps the byte at its serial number locked. It is seated until it
//! leaves or is buried. Blocks whose owner is not seated are garbage, which sweeps free.

use std::fs::File;
use std::io;

use super::client::Client;
use super::lock::{Patience, unless_busy};
use super::segment::{Segment, damaged};
use super::shelf;
use crate::arena::format::{ClientId, Seat};
use crate::sys::clock;
use crate::sys::shm::ByteLock;
use crate::{Error, ErrorKind, Result};

/// How many clients a newcomer looks at for the dead. Each look is a system call.
const PATROL: usize = 4;

/// Picks a few of `all` to check for dead clients. Successive clients pick successive ones.
fn patrol<T>(all: &[T], id: ClientId) -> impl Iterator<Item = &T> {
    let start = id.serial() as usize * PATROL % all.len().max(1);
    all[start..].iter().chain(&all[..start]).take(PATROL)
}

#[cold]
pub(crate) fn cannot_join(cause: io::Error) -> Error {
    let message = format!(
        "cannot join the arena: {cause}. Each client needs two free descriptors (ulimit -n), a \
         mounted /proc, and a file system with locks."
    );
    Error::caused(ErrorKind::Os, message, &cause)
}

impl Segment {
    /// Seats a new client, which lives for as long as `life` is open.
    pub(crate) fn join(&self, life: &File) -> Result<ClientId> {
        let census = &self.header().census;
        let mut newcomer = None;
        // More than one try is needed only if the count was damaged.
        for _ in 0..=self.geometry.seats {
            let id = ClientId::new(census.serials.bump(), ClientId::NO_SEAT);
            let lock = || ByteLock::Exclusive.try_take(life, id.serial()).map_err(cannot_join);
            if id.serial() != 0 && lock()? {
                newcomer = Some(Client { segment: self, id });
                break;
            }
        }
        let newcomer = newcomer.ok_or_else(damaged)?;
        let serial = newcomer.id.serial();
        // One dead client often stands for many. The sooner they are buried, the fewer new blocks
        // are laid out around theirs.
        let deaths = census.deaths.get();
        unless_busy(newcomer.bury_among(patrol(self.used_seats(), newcomer.id), Patience::Brief))?;
        if census.deaths.get() != deaths {
            unless_busy(newcomer.bury_dead(Patience::Brief))?;
        }

        let sit = || {
            self.seats().iter().enumerate().find_map(|(index, seat)| {
                let id = ClientId::new(serial, index);
                (seat.client.get() == 0).then(|| census.seats_used.raise(index as u64 + 1))?;
                seat.client.replace(0, id.0).then(|| seat.pid.set(std::process::id().into()))?;
                Some(id)
            })
        };
        if let Some(id) = sit() {
            return Ok(id);
        }
        newcomer.bury_dead(Patience::Full)?;
        sit().ok_or_else(|| {
            let message = format!(
                "cannot join the arena: it has all the {} clients that it takes. Close one, or \
                 create the arena with a larger `max_clients`.",
                self.geometry.seats
            );
            Error::new(ErrorKind::Exhausted, message)
        })
    }

    /// Gives up a client's hazards, lanes and seat. If this is cut short, it can be repeated.
    fn unseat(&self, seat: &Seat, index: usize) {
        self.clear_hazards_of(index);
        for lane in self.lanes_of(ClientId(seat.client.get())) {
            lane.shelves.as_flattened().iter().for_each(|place| _ = shelf::take(place));
            lane.client.set(0);
        }
        seat.has_device.set(0);
        seat.protects_all.set(0);
        seat.dead_since.set(0);
        seat.client.set(0);
    }
}

impl<'a> Client<'a> {
    /// Leaves the arena. The client must own no block.
    pub(crate) fn leave(self) {
        let had_hazards =
            self.seat().protects_all.get() != 0 || self.hazards_of(self.id).next().is_some();
        if had_hazards {
            // Stay seated, to be buried: only the sweep after a burial frees what they protect.
            return;
        }
        self.unseat(self.seat(), self.id.seat());
    }

    /// Takes a lane for a thread, and returns its number.
    pub(crate) fn take_lane(self) -> Option<usize> {
        let take = || {
            self.lanes().iter().enumerate().position(|(index, lane)| {
                lane.client.get() == 0 && {
                    self.header().census.lanes_used.raise(index as u64 + 1);
                    lane.client.replace(0, self.id.0)
                }
            })
        };
        take().or_else(|| {
            let owners =
                patrol(self.segment.lanes(), self.id).map(|lane| ClientId(lane.client.get()));
            let seats = owners.filter_map(|owner| self.segment.seats().get(owner.seat()));
            self.bury_among(seats, Patience::Brief).ok().and_then(|()| take())
        })
    }

    /// Unseats every dead client that is not in quarantine.
    pub(crate) fn bury_dead(self, patience: Patience) -> Result<()> {
        self.bury_among(self.segment.used_seats().iter(), patience)
    }

    fn bury_among(self, seats: impl Iterator<Item = &'a Seat>, patience: Patience) -> Result<()> {
        let census = &self.segment.header().census;
        let dead: Vec<_> = seats
            .map(|seat| (seat, ClientId(seat.client.get())))
            .filter(|&(_, id)| id.0 != 0 && id != self.id && !self.is_alive(id))
            .collect();
        if dead.is_empty() && census.lock.get() == 0 {
            return Ok(());
        }
        let guard = self.lock(&census.lock, &census.waiters, patience)?;
        // A holder that died may have emptied a seat without counting the death.
        let mut buried = guard.needs_repair();
        for (seat, id) in dead {
            if seat.client.get() == id.0 && !self.is_in_quarantine(seat) {
                // The seat's own index is used, since a damaged id could name a living client's.
                self.unseat(seat, self.seats().element_offset(seat).unwrap_or(ClientId::NO_SEAT));
                buried = true;
            }
        }
        if buried {
            census.deaths.bump();
        }
        guard.set_needs_repair(false);
        Ok(())
    }

    /// Whether a dead client's devices may still be at work. The first call starts the time.
    fn is_in_quarantine(self, seat: &Seat) -> bool {
        if seat.has_device.get() == 0 || self.geometry.quarantine_ms == 0 {
            return false;
        }
        let now = clock::exact_now_ms().max(1);
        if seat.dead_since.get() == 0 {
            seat.dead_since.set(now);
        }
        let waited = now.abs_diff(seat.dead_since.get());
        // Both readings are rounded down, so an equal difference may be a little too short.
        let is_in_quarantine = waited <= self.geometry.quarantine_ms;
        is_in_quarantine.then(|| self.header().census.quarantine.set(1)).is_some()
    }

    /// Whether a dead client's blocks are being kept for its devices.
    pub(crate) fn has_quarantine(self) -> bool {
        let hint = &self.header().census.quarantine;
        if hint.get() == 0 {
            return false;
        }
        let is_kept = self.used_seats().iter().any(|seat| seat.dead_since.get() != 0);
        hint.set(is_kept.into());
        is_kept
    }
}
