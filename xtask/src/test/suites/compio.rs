//! `pinhold-compio`, which has a workspace of its own.

use std::process::Command;

use anyhow::Result;

use crate::test::Run;
use crate::{cargo, host};

/// The tests run with both of compio's drivers, and the lints see the default features.
pub fn all(run: &mut Run) -> Result<()> {
    run.tests("the tests and the file server", &mut tests()?);
    run.step("rustfmt", &mut command(["fmt", "--check"])?);
    run.step("clippy", &mut command(["clippy", "--all-targets", "--", "--deny", "warnings"])?);
    let mut doc = command(["doc", "--no-deps", "--lib"])?;
    run.step("rustdoc", doc.env("RUSTDOCFLAGS", "--deny warnings"));
    Ok(())
}

pub fn tests() -> Result<Command> {
    command(["test", "--all-features"])
}

fn command<'a>(args: impl IntoIterator<Item = &'a str>) -> Result<Command> {
    let mut cargo = cargo::command(args);
    cargo.current_dir(host::root().join("crates/pinhold-compio"));
    cargo.env("CARGO_TARGET_DIR", host::target()?.join("compio"));
    Ok(cargo)
}
