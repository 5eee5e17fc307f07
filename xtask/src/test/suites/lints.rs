//! Checks of the source that run none of it.

use anyhow::{Result, ensure};

use crate::test::Run;
use crate::{cargo, host, layers, python};

const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

pub fn rustfmt(run: &mut Run) -> Result<()> {
    if has_component(run, "fmt", "rustfmt") {
        run.step("workspace", &mut cargo::command(["fmt", "--all", "--check"]));
        run.step("peers", &mut cargo::in_peers(["fmt", "--check"])?);
        run.step("python", &mut python::cargo(["fmt", "--check"])?);
    }
    Ok(())
}

pub fn clippy(run: &mut Run) -> Result<()> {
    if has_component(run, "clippy", "clippy") {
        run.step(
            "workspace",
            cargo::on_everything("clippy").arg("--all-targets").args(DENY_WARNINGS),
        );
        let mut plain = cargo::command(["clippy", "--package", "pinhold"]);
        run.step("the library without features", plain.args(DENY_WARNINGS));
        // The test profile is how clippy is asked for a library's unit tests alone.
        run.step(
            "loom",
            cargo::with_loom("clippy")?.args(["--profile", "test"]).args(DENY_WARNINGS),
        );
        let mut peers = cargo::in_peers(["clippy", "--all-features", "--all-targets"])?;
        run.step("peers", peers.args(DENY_WARNINGS));
        run.step("python", python::cargo(["clippy"])?.args(DENY_WARNINGS));
    }
    Ok(())
}

pub fn rustdoc(run: &mut Run) -> Result<()> {
    let mut doc = cargo::on_everything("doc");
    run.step("workspace", doc.args(["--no-deps", "--lib"]).env("RUSTDOCFLAGS", "--deny warnings"));
    Ok(())
}

pub fn layers(run: &mut Run) -> Result<()> {
    run.check(|| {
        let faults = layers::faults()?;
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        Ok(())
    });
    Ok(())
}

fn has_component(run: &mut Run, subcommand: &str, component: &str) -> bool {
    let found = host::output(&mut cargo::command([subcommand, "--version"])).is_ok();
    if !found {
        run.skip(format!("{component} is not installed: rustup component add {component}"));
    }
    found
}
