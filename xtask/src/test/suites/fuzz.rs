//! A short run of each fuzz target in `fuzz/`, from a fixed seed and an empty corpus.

use std::process::Command;

use anyhow::Result;

use crate::test::Run;
use crate::{cargo, host};

/// With the number of inputs that each takes in a few seconds.
const TARGETS: [(&str, u32); 5] =
    [("arena", 1000), ("disk", 500), ("handle", 10_000), ("settings", 20_000), ("size", 100_000)];

pub fn targets(run: &mut Run) -> Result<()> {
    if host::find_program("c++").is_none() {
        run.skip("libFuzzer is built with a C++ compiler: apt install g++");
        return Ok(());
    }
    for (name, inputs) in TARGETS {
        let mut fuzzer = command(["run", "--release", "--bin", name, "--"])?;
        fuzzer.args(["-seed=1", "-verbosity=0", "-len_control=0", "-max_len=128", "-timeout=60"]);
        run.step(name, fuzzer.arg(format!("-runs={inputs}")));
    }
    run.step("rustfmt", &mut command(["fmt", "--check"])?);
    // In the same profile, or libFuzzer would be built again.
    run.step("clippy", &mut command(["clippy", "--release", "--", "--deny", "warnings"])?);
    Ok(())
}

/// `RUSTFLAGS` would replace the flags for coverage that the folder's own settings give.
pub fn command<'a>(args: impl IntoIterator<Item = &'a str>) -> Result<Command> {
    let mut cargo = cargo::command(args);
    cargo.current_dir(host::root().join("fuzz")).env_remove("RUSTFLAGS");
    cargo.env("CARGO_TARGET_DIR", host::target()?.join("fuzz"));
    Ok(cargo)
}
