//! The harness of the benchmark. Each program in `src/bin` is a family of rows.
//!
//! A row is measured in a process of its own ([`Rows`]). It times two [`Side`]s in turn
//! ([`compare`]) and reports how they relate ([`Figure`]).

mod compare;
mod crew;
mod figure;
mod floor;
mod memory;
mod registrar;
mod rows;
mod shim;
mod side;

pub use compare::{Pairs, compare, compare_in_processes, fork};
pub use figure::{Figure, median};
pub use floor::floor;
pub use memory::{Mapping, resident_bytes};
pub use registrar::Idle;
pub use rows::Rows;
pub use shim::Shim;
pub use side::{Side, Work, each, opaque};
