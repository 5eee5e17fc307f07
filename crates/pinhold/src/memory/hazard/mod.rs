//! Hazard pointers, which keep an object alive without a write to it.

#[cfg(all(test, loom))]
mod loom_tests;
mod protocol;
mod records;

pub(crate) use protocol::{FIRST_OWN_FLAG, HazardPointer, LIVE, Life, READY};
pub(crate) use records::{HazardRecord, Scan};
