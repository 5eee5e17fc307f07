//! Calling cargo, and finding what it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::host;

/// The cargo that started this program, in the repository's top folder.
pub fn command<'a>(args: impl IntoIterator<Item = &'a str>) -> Command {
    command_with(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()).into(), args)
}

/// [`command`] with another cargo.
pub fn command_with<'a>(program: PathBuf, args: impl IntoIterator<Item = &'a str>) -> Command {
    let mut cargo = Command::new(program);
    cargo.args(args).current_dir(host::root());
    // `cargo run` describes this package in the environment. Build scripts that watch those
    // variables would run again whenever cargo is called with and without the runner in turn.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// [`command`] in the benchmark's workspace, which builds in a folder of its own inside ours.
pub fn in_peers<'a>(args: impl IntoIterator<Item = &'a str>) -> Result<Command> {
    let mut cargo = command(args);
    cargo
        .current_dir(host::root().join("peers"))
        .env("CARGO_TARGET_DIR", host::target()?.join("peers"));
    Ok(cargo)
}

/// `cargo SUBCOMMAND` on every package with every feature. The suites share this choice, since
/// any other would compile the same code again.
pub fn on_everything(subcommand: &str) -> Command {
    command([subcommand, "--workspace", "--all-features"])
}

/// `cargo SUBCOMMAND` on the library with loom switched in. The flag changes every crate's
/// build, so this one has a target folder of its own.
pub fn with_loom(subcommand: &str) -> Result<Command> {
    let mut cargo = command([subcommand, "--package", "pinhold", "--lib"]);
    cargo.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", host::target()?.join("loom"));
    Ok(cargo)
}

/// A test binary, a program or an example.
pub struct Executable {
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package, where cargo would run a test.
    pub package: PathBuf,
    is_test: bool,
}

/// What a build made.
pub struct Build(Vec<Executable>);

impl Build {
    /// Runs a cargo command that builds.
    pub fn by(cargo: &mut Command) -> Result<Self> {
        cargo.arg("--message-format=json-render-diagnostics");
        let messages = host::output(cargo.stderr(Stdio::inherit()))?;
        Ok(Self(messages.lines().filter_map(executable).collect()))
    }

    /// The binaries of unit and integration tests.
    pub fn tests(&self) -> impl Iterator<Item = &Executable> {
        self.0.iter().filter(|executable| executable.is_test)
    }

    /// A program or an example. `cargo test` builds a program if its package has integration tests.
    pub fn program(&self, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|executable| !executable.is_test && executable.name == name);
        Ok(&found.with_context(|| format!("the build has no program named {name}"))?.path)
    }
}

fn executable(message: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(message).ok()?;
    Some(Executable {
        name: message["target"]["name"].as_str()?.into(),
        path: message["executable"].as_str()?.into(),
        package: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}
