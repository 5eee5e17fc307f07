//! The registrars, called directly, against the real kernel.

#[cfg(all(feature = "fabric", feature = "ucx"))]
mod adopted;
mod conformance;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_copies;
#[cfg(feature = "cuda")]
mod direct_cuda;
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
