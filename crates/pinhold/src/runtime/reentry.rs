//! Registrars that call back into the library.
//!
//! A thread inside a registrar holds locks of that registrar's budget. It may go on into another
//! budget, and wait for that one's. Each such step is an edge of a wait-for graph, until the
//! registrar returns. A step that would close a cycle, on one thread or across several, is refused.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use super::background::with_helpers;
use super::callback::Deputies;
use super::fork::PerProcess;
use crate::sys::sync::lock;

/// One call to a registrar, on the stack of its thread. Its helpers share it.
struct Frame {
    budget: usize,
    registrar: usize,
    /// Relaxed: it is read only after the helpers have been joined.
    has_edges: AtomicBool,
    /// Work that runs once this thread has left all registrars.
    postponed: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

struct Edge {
    /// The address of the frame that took the step.
    frame: usize,
    from: usize,
    to: usize,
}

static EDGES: PerProcess<Mutex<Vec<Edge>>> = PerProcess::new();

thread_local! {
    /// The innermost frame, or null.
    static INNERMOST: Cell<*const Frame> = const { Cell::new(ptr::null()) };
}

fn with_innermost<T>(work: impl FnOnce(&Frame) -> T) -> Option<T> {
    // SAFETY: `inside_registrar` keeps the frame for as long as it is the thread's innermost.
    unsafe { INNERMOST.get().as_ref() }.map(work)
}

/// Registrars of one name may be clones that share a lock, so they count as one.
pub(crate) fn number_of(name: &str) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as usize
}

/// Runs `call`, which does not unwind, as a call to a registrar. A budget is known by its
/// address, and a registrar by [`number_of`] its name.
pub(crate) fn inside_registrar<T>(budget: usize, registrar: usize, call: impl FnOnce() -> T) -> T {
    let frame = Frame { budget, registrar, has_edges: false.into(), postponed: Mutex::default() };
    let outer = INNERMOST.replace(&raw const frame);
    let result = call();
    INNERMOST.set(outer);
    if frame.has_edges.load(Relaxed) {
        lock(EDGES.get()).retain(|edge| edge.frame != (&raw const frame).addr());
    }
    let postponed = frame.postponed.into_inner().unwrap_or_else(PoisonError::into_inner);
    postponed.into_iter().for_each(outside_registrars);
    result
}

/// Runs `work`, which does not unwind, here and on up to `count` helpers, and waits for them. What
/// the helpers ask of the library counts as asked from inside this thread's call to a registrar.
pub(crate) fn on_helpers_too(count: usize, work: &(dyn Fn() + Sync)) {
    // SAFETY: this thread's innermost frame outlives this function.
    let (frame, deputies) = (unsafe { INNERMOST.get().as_ref() }, Deputies::new());
    let help = || {
        INNERMOST.set(frame.map_or(ptr::null(), ptr::from_ref));
        deputies.hushed(work);
        // The destructors of this thread's locals come after the call.
        INNERMOST.set(ptr::null());
    };
    with_helpers(c"pinhold-calling", count, &help, work);
}

/// Runs `work` now, or once this thread has left all registrars.
pub(crate) fn outside_registrars(work: Box<dyn FnOnce() + Send>) {
    let mut work = Some(work);
    with_innermost(|frame| lock(&frame.postponed).extend(work.take()));
    work.into_iter().for_each(|work| work());
}

/// Whether this thread may wait for the locks of that budget, and call its registrars.
pub(crate) fn may_enter(budget: usize) -> bool {
    with_innermost(|frame| step(frame, frame.budget, budget)).unwrap_or(true)
}

/// Whether this thread may call that registrar to deregister. Deregistering waits for no lock of the
/// budget, so within one budget only the registrars' own locks can form a cycle.
pub(crate) fn may_deregister(budget: usize, registrar: usize) -> bool {
    let step = |frame: &Frame| match frame.budget == budget {
        true => step(frame, frame.registrar, registrar),
        false => step(frame, frame.budget, budget),
    };
    with_innermost(step).unwrap_or(true)
}

/// Adds an edge, unless that would close a cycle.
fn step(frame: &Frame, from: usize, to: usize) -> bool {
    let (mut edges, id) = (lock(EDGES.get()), ptr::from_ref(frame).addr());
    if leads(&edges, to, from) {
        return false;
    }
    if !edges.iter().any(|edge| (edge.frame, edge.to) == (id, to)) {
        edges.push(Edge { frame: id, from, to });
        frame.has_edges.store(true, Relaxed);
    }
    true
}

/// Whether a path leads from one node to the other. The graph has no cycle, so the search ends.
fn leads(edges: &[Edge], from: usize, to: usize) -> bool {
    let mut next =
        Vec::from_iter(edges.iter().filter(|edge| edge.from == from).map(|edge| edge.to));
    next.sort_unstable();
    next.dedup();
    from == to || next.into_iter().any(|next| leads(edges, next, to))
}
