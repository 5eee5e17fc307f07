//! The cache's rows, for which the newest UCX comes from conda-forge.

use std::process::Command;

use anyhow::Result;

use super::{Bench, program};
use crate::conda;

pub fn measure(bench: &mut Bench) -> Result<()> {
    with_ucx(bench, program("cache")?)
}

pub fn with_ucx(bench: &mut Bench, mut program: Command) -> Result<()> {
    match conda::cached("ucx", &["ucx"]) {
        Ok(prefix) => _ = program.env("PEERS_UCX", prefix),
        // The rows that need it say that it is missing, and the others still run.
        Err(error) => eprintln!("cannot install conda-forge's UCX: {error:#}"),
    }
    bench.rows(&mut program)
}
