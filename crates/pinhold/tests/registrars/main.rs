//! The registrars, called directly, against the real kernel.

mod conformance;
mod examples;
mod guest_verbs;
mod mlock;
mod own;
mod rigs;
mod several;
mod support;
mod uring;
