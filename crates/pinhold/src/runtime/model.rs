//! What the loom models share: the way to run one, and the asymmetric fence as loom can check it.
//!
//! A light barrier pairs only with a heavy one, and never with a full or another light one. So each
//! thread has an atomic of its own. Its light barriers exchange that one, and a heavy barrier
//! exchanges all of them, as `membarrier` interrupts every thread.

use std::cell::Cell;

use loom::sync::atomic::AtomicU8;
use loom::sync::atomic::Ordering::AcqRel;

/// The most threads of a model that may use a light barrier.
const THREADS: usize = 3;

loom::lazy_static! {
    static ref INTERRUPTS: ([AtomicU8; THREADS], Cell<usize>) = Default::default();
}

loom::thread_local! {
    static OWN: usize = INTERRUPTS.1.replace(INTERRUPTS.1.get() + 1);
}

pub(super) fn light() {
    // AcqRel: what comes before one barrier of a pair is seen after the other.
    INTERRUPTS.0[OWN.with(|own| *own)].swap(0, AcqRel);
}

pub(super) fn interrupt_all() {
    // AcqRel: as in `light`.
    INTERRUPTS.0.iter().for_each(|thread| _ = thread.swap(0, AcqRel));
}

/// Runs `body` in each order of its threads' steps that has at most three preemptions.
#[cfg(test)]
pub(crate) fn check(body: impl Fn() + Send + Sync + 'static) {
    check_within(3, body);
}

#[cfg(test)]
pub(crate) fn check_within(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        // If another thread made the atomics, all would see what it had done before.
        let _ = &*INTERRUPTS;
        body();
    });
}

/// Runs two steps against each other on what `prepare` makes, and then `finish`.
///
/// loom remembers only an atomic's last access. If a thread loads a word and then writes it, loom
/// does not try that write before another thread's earlier load. So each step gets to go first.
#[cfg(test)]
pub(crate) fn race<T: Send + Sync + 'static, Made: Into<std::sync::Arc<T>>>(
    prepare: impl Fn() -> Made + Copy + Send + Sync + 'static,
    [one, other]: [fn(&T); 2],
    finish: impl Fn(&T) + Copy + Send + Sync + 'static,
) {
    for (first, second) in [(one, other), (other, one)] {
        check(move || {
            let shared = prepare().into();
            let for_second = shared.clone();
            let thread = loom::thread::spawn(move || second(&for_second));
            first(&shared);
            thread.join().unwrap();
            finish(&shared);
        });
    }
}
