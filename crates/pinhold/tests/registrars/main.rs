//! The registrars, called directly, against the real kernel.

#[cfg(all(feature = "fabric", feature = "ucx"))]
mod adopted;
mod conformance;
mod examples;
mod guest_verbs;
#[cfg(all(feature = "fabric", feature = "ucx"))]
mod libraries;
mod mlock;
mod own;
mod parallel;
mod rigs;
mod several;
mod support;
mod uring;
