//! Domains and pools, through the public API.

mod buffers;
mod callbacks;
mod checked;
mod classes;
mod domain;
mod fairness;
mod faults;
mod fork;
mod guest;
mod host;
mod kernel;
mod model;
mod outstanding;
mod ownership;
mod pressure;
mod reentry;
mod stash;
mod stress;
mod support;
mod threads;
mod transport;
mod waiting;
