//! What stands in for the disk tier in a build without its feature.

use std::path::Path;

use super::backing::DiskStats;
use super::opened::Arena;
use super::shared::Segment;
use crate::{Error, ErrorKind, Result};

/// No builder can ask for a disk, so there is no such value.
#[derive(Clone, Debug)]
pub(super) enum DiskOptions {}

impl DiskOptions {
    pub(super) fn claim(&self, _: u32, _: Option<u32>) -> Result<&Self> {
        match *self {}
    }

    pub(super) fn annex_len(&self, _: usize) -> usize {
        match *self {}
    }

    pub(super) fn found(&self, _: Arena, _: bool, _: Option<&Path>) -> Result<Arena> {
        match *self {}
    }

    pub(super) fn agree_with(&self, _: &Arena) -> Result<()> {
        match *self {}
    }
}

/// There is no such value either.
pub(super) struct DiskObserver<'a>(&'a DiskOptions);

impl DiskObserver<'_> {
    pub(super) fn new(_: &Segment) -> Result<Self> {
        Err(unsupported())
    }

    pub(super) fn counts(&self) -> (usize, u64) {
        match *self.0 {}
    }

    pub(super) fn stats(&self) -> DiskStats {
        match *self.0 {}
    }

    pub(super) fn glance_at_keys(&self, _: impl FnMut(&[u8], usize)) -> bool {
        match *self.0 {}
    }
}

pub(super) fn attach(_: Arena) -> Result<Arena> {
    Err(unsupported())
}

fn unsupported() -> Error {
    let message = "cannot open the arena: it has a disk, and this build of pinhold has no disk \
                   tier. Turn on the crate's `disk` feature.";
    Error::new(ErrorKind::Unsupported, message)
}
