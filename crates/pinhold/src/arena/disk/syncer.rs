//! Making checkpoints on a thread, so that a writer does not wait for the device.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::tier::Tier;
use crate::arena::shared::{Patience, unless_busy};
use crate::runtime::background::Joinable;
use crate::runtime::callback::say;
use crate::runtime::fork::PerProcess;
use crate::sys::sync::lock;

/// A checkpoint is due after this many bytes, which until then take room in the page cache.
const CHECKPOINT: u64 = 8 << 20;
/// A writer that is this far ahead waits for the thread. That bounds what a reopening must verify.
const MOST_AHEAD: u64 = 128 << 20;
/// While another client is the keeper, a thread is started only after each this many bytes.
const RETRY: u64 = 2 << 20;

/// Dropping it waits for the thread. A forked child has none of its parent's.
pub(super) struct Syncer {
    // The fields are dropped in this order.
    own: PerProcess<Mutex<LastSync>>,
    pub(super) tier: Arc<Tier>,
}

#[derive(Default)]
struct LastSync {
    thread: Option<Joinable>,
    /// Relaxed: it is a hint, and joining the thread orders all that it did.
    is_running: Arc<AtomicBool>,
    /// The log's `written` when the thread was started.
    written: u64,
}

impl Syncer {
    pub(super) fn new(tier: Tier) -> Self {
        Self { own: PerProcess::new(), tier: Arc::new(tier) }
    }

    /// Starts a checkpoint if one is due.
    pub(super) fn after_change(&self) {
        let (tier, header) = (&*self.tier, self.tier.catalog().annex.header);
        let written = header.log.written.get();
        let ahead = written.saturating_sub(header.keeper.checkpoint.get());
        if ahead < CHECKPOINT {
            return;
        }
        let mut last = lock(self.own.get());
        if written.saturating_sub(last.written) < RETRY
            || last.is_running.load(Relaxed) && ahead < MOST_AHEAD
        {
            return;
        }
        last.thread = None;
        last.written = written;
        last.is_running.store(true, Relaxed);
        let is_running = last.is_running.clone();
        // A later change or flush meets the same error, so the thread need not report it.
        let work = move || {
            let _ = tier.keeper(Patience::Brief).and_then(|keeper| keeper.checkpoint());
            is_running.store(false, Relaxed);
        };
        // SAFETY: the tier stays where it is until `own` has been dropped, which joins the thread.
        last.thread = unsafe { Joinable::start(c"pinhold-syncing", work) }.ok();
        if last.thread.is_none() {
            last.is_running.store(false, Relaxed);
            drop(last);
            if let Err(error) =
                unless_busy(tier.keeper(Patience::Brief).and_then(|it| it.checkpoint()))
            {
                say!(Error, "{error}");
            }
        }
    }
}
