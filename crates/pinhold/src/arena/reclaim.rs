//! Taking back what nobody uses, at a cost that does not grow with the number of clients.
//!
//! Only the kernel knows who has died, and it must be asked about each client. So a *round* over
//! all clients is followed by a pause that is a multiple of its cost. With a few clients, the pause
//! is over sooner than a death could be noticed in any other way.

use super::format::Pause;
use super::keys::LockedKeys;
use super::shared::{Client, Patience, unless_busy, with_cost};
use crate::Result;

/// Rounds before evictions take at most one part in this many, plus one, of a CPU.
const PAUSE_BEFORE_EVICTION: u64 = 15;
/// The same for rounds before refusals, which are worse than evictions if they are needless.
const PAUSE_BEFORE_REFUSAL: u64 = 3;

impl Client<'_> {
    /// Takes back all that nobody uses. It does what it can before it reports a busy lock.
    pub(crate) fn reclaim(self, patience: Patience) -> Result<()> {
        self.go_round(patience).and(self.collect_and_sweep(patience))
    }

    /// Takes back all that nobody uses, but makes a round only if one is due.
    pub(super) fn reclaim_before_refusal(self, patience: Patience) -> Result<()> {
        let pause = &self.header().census.before_refusal;
        let round = self.with_pause(pause, PAUSE_BEFORE_REFUSAL, || self.go_round(patience));
        round.and(self.clear_stocked_shelves(patience)).and(self.collect_and_sweep(patience))
    }

    /// Takes back what is cheap to find, and the rest if a round is due. The caller's lock keeps
    /// other clients from evicting meanwhile, and from making the same round.
    pub(super) fn reclaim_before_eviction(self, keys: &LockedKeys<'_>) -> Result<()> {
        let round = || {
            let outcome = self.go_round(Patience::Brief).and(keys.collect_garbage());
            outcome.and(self.sweep_all(Patience::Brief))
        };
        let pause = &self.header().census.before_eviction;
        unless_busy(self.with_pause(pause, PAUSE_BEFORE_EVICTION, round))?;
        keys.collect_if_worthwhile()
    }

    /// Makes a round unless the pause after the last still lasts.
    fn with_pause(
        self,
        pause: &Pause,
        factor: u64,
        round: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !pause.is_over() {
            return Ok(());
        }
        let deaths = &self.header().census.deaths;
        let before = deaths.get();
        let (outcome, cost) = with_cost(round);
        // One death is often followed by more, and a round that met a busy lock is unfinished.
        if outcome.is_ok() && deaths.get() == before {
            pause.begin(cost.saturating_mul(factor));
        }
        outcome
    }

    /// Buries the dead, and frees the blocks on all shelves.
    fn go_round(self, patience: Patience) -> Result<()> {
        let outcome = self.bury_dead(patience);
        for lane in self.used_lanes().iter().filter(|lane| lane.client.get() != 0) {
            // A busy sub-pool is not reported here, because its sweep fails too.
            self.clear_shelves(lane, patience)?;
        }
        outcome
    }

    fn collect_and_sweep(self, patience: Patience) -> Result<()> {
        let keys = &self.header().writer;
        let has_tables_to_drop = keys.entries.get() == 0 && self.depth() > 0;
        let collect = || self.lock_keys(patience)?.collect_garbage();
        let is_due = keys.retired.get() != 0 || keys.lock.get() != 0 || has_tables_to_drop;
        let outcome = if is_due { collect() } else { Ok(()) };
        outcome.and(self.sweep_all(patience))
    }

    fn sweep_all(self, patience: Patience) -> Result<()> {
        let sweep = |sub_pool| self.heap(sub_pool, patience)?.sweep(true);
        (0..self.geometry.sub_pools).map(sweep).fold(Ok(()), Result::and)
    }
}
