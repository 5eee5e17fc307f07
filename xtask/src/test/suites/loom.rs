//! The library's unit tests with `loom` in their path, on loom's atomics.

use anyhow::Result;

use super::xtask;
use crate::cargo;
use crate::test::Run;

pub fn models(run: &mut Run) -> Result<()> {
    run.tests("models", cargo::with_loom("test")?.arg("loom"));
    Ok(())
}

pub fn mutants(run: &mut Run) -> Result<()> {
    run.step("a sample of the mutants", &mut xtask(["mutate", "--sample"]));
    Ok(())
}
