//! Registrars that call back into the library.
//!
//! A thread inside a registrar holds locks of that registrar's budget. It may go on into another
//! budget, and wait for that one's. Each such step is an edge of a wait-for graph, until the
//! registrar returns. A step that would close a cycle, on one thread or across several, is refused.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ptr;
use std::sync::Mutex;

use crate::runtime::fork::PerProcess;
use crate::sys::sync::lock;

/// One call to a registrar, on the stack of its thread.
struct Frame {
    budget: usize,
    registrar: usize,
    has_edges: Cell<bool>,
    /// Work that runs once this thread has left all registrars.
    postponed: RefCell<Vec<Box<dyn FnOnce()>>>,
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
pub(super) fn number_of(name: &str) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as usize
}

/// Runs `call`, which does not unwind, as a call to a registrar. A budget is known by its
/// address, and a registrar by [`number_of`] its name.
pub(super) fn inside_registrar<T>(budget: usize, registrar: usize, call: impl FnOnce() -> T) -> T {
    let frame =
        Frame { budget, registrar, has_edges: Cell::new(false), postponed: RefCell::default() };
    let outer = INNERMOST.replace(&raw const frame);
    let result = call();
    INNERMOST.set(outer);
    if frame.has_edges.get() {
        lock(EDGES.get()).retain(|edge| edge.frame != (&raw const frame).addr());
    }
    frame.postponed.take().into_iter().for_each(outside_registrars);
    result
}

/// Runs `work` now, or once this thread has left all registrars.
pub(super) fn outside_registrars(work: Box<dyn FnOnce()>) {
    let mut work = Some(work);
    with_innermost(|frame| frame.postponed.borrow_mut().extend(work.take()));
    work.into_iter().for_each(|work| work());
}

/// Whether this thread may wait for the locks of that budget, and call its registrars.
pub(super) fn may_enter(budget: usize) -> bool {
    with_innermost(|frame| step(frame, frame.budget, budget)).unwrap_or(true)
}

/// Whether this thread may call that registrar to deregister. Deregistering waits for no lock of the
/// budget, so within one budget only the registrars' own locks can form a cycle.
pub(super) fn may_deregister(budget: usize, registrar: usize) -> bool {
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
        frame.has_edges.set(true);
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
