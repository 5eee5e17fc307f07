//! What stands in for the disk tier in a build without its feature.

use std::path::Path;

use super::opened::Arena;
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

pub(super) fn attach(_: Arena) -> Result<Arena> {
    let message = "cannot open the arena: it has a disk, and this build of pinhold has no disk \
                   tier. Turn on the crate's `disk` feature.";
    Err(Error::new(ErrorKind::Unsupported, message))
}
