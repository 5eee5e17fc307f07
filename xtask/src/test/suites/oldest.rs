//! The oldest Rust that pinhold supports, from conda-forge.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::test::Run;
use crate::{cargo, conda, host};

const VERSION: &str = env!("CARGO_PKG_RUST_VERSION");
pub const AARCH64: &str = "aarch64-unknown-linux-gnu";

pub fn check(run: &mut Run) -> Result<()> {
    if run.can(Toolchain::check_machine()) {
        run.step(&format!("Rust {VERSION}"), &mut command()?);
    }
    Ok(())
}

pub fn command() -> Result<Command> {
    let mut check = Toolchain::install()?.cargo(["check", "--workspace", "--all-features"])?;
    // As the installed C library is built.
    check.env("RUSTFLAGS", "--cfg initial_exec");
    Ok(check)
}

/// It also has the standard library for [`AARCH64`].
pub struct Toolchain(PathBuf);

impl Toolchain {
    pub fn check_machine() -> Result<()> {
        ensure!(cfg!(target_arch = "x86_64"), "Rust {VERSION} is installed only on x86-64");
        conda::check_machine(&format!("Rust {VERSION}"))
    }

    pub fn install() -> Result<Self> {
        let names = ["rust", "rust-std-x86_64-unknown-linux-gnu", &format!("rust-std-{AARCH64}")];
        let mut packages = Vec::from(names.map(|name| format!("{name}={VERSION}.0")));
        // Its other needs are a C compiler and libraries that the machine has.
        packages.push("--no-deps".into());
        conda::cached(&format!("rust-{VERSION}"), &packages).map(Self)
    }

    /// Its cargo, with a target folder of its own.
    pub fn cargo<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Result<Command> {
        let mut cargo = cargo::command_with(self.0.join("bin/cargo"), args);
        cargo.env("RUSTC", self.0.join("bin/rustc"));
        // The runner's own cargo has put its toolchain's libraries there.
        cargo.env_remove("LD_LIBRARY_PATH").env("CARGO_TARGET_DIR", host::target()?.join("oldest"));
        Ok(cargo)
    }
}
