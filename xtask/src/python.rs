//! The Python environments and the package, for the Python suite and the Python benchmark.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cargo, conda, host};

/// From PyPI, at fixed versions, so that a new release of a linter fails no old commit.
const TOOLS: [&str; 8] = [
    "ruff==0.17.8",
    "mypy==2.5.0",
    "pytest==9.2.0",
    "numpy==2.4.6",
    "pillow==13.0.0",
    "tqdm==4.70.1",
    "prometheus-client==0.27.0",
    LMDB,
];
const LMDB: &str = "lmdb==3.0.0";

// The rest are from conda-forge. Their Pythons differ, which puts the stable ABI to the test.

/// The oldest and the newest torch that docs/python.md claims.
const OLDEST_TORCH: &[&str] = &["python=3.11", "pytorch=2.0=cpu_generic*", "numpy=1.24", "pytest"];
const NEWEST_TORCH: &[&str] = &["python=3.13", "pytorch-cpu=2.14", "numpy", "pytest"];

/// The newest torch that torchvision is built for, with what people train with.
const WITH_TORCH: &[&str] = &[
    "python=3.12",
    "pytorch-cpu=2.13",
    "torchvision=*=cpu*",
    "datasets=5.0",
    "lightning=2.6",
    "accelerate=1.13",
    "pip",
    "pillow",
    "pytest",
];

/// Fails, and says what to install, if this machine cannot make [`Environment::tools`].
pub fn check_machine() -> Result<()> {
    let check = "import sys, ensurepip; sys.exit(sys.version_info < (3, 11))";
    let found = host::output(host::command("python3").args(["-c", check]));
    found.ok().map(drop).context("python3 must be 3.11 or later, with venv (Debian: python3-venv)")
}

/// A Python installation in the user's cache.
pub struct Environment(PathBuf);

impl Environment {
    /// A virtual environment with the tools and the peers, but no torch.
    pub fn tools() -> Result<Self> {
        check_machine()?;
        let python = host::output(host::command("python3").arg("-VV"))?;
        Self::cached("python", (TOOLS, python), |prefix| {
            host::output(host::command("python3").args(["-m", "venv"]).arg(prefix))?;
            host::output(Self(prefix.into()).pip_install().args(TOOLS)).map(drop)
        })
    }

    /// An environment with torch for CPUs, and frameworks on top of it. It needs micromamba.
    pub fn with_torch() -> Result<Self> {
        Self::cached("torch", (WITH_TORCH, LMDB), |prefix| {
            conda::create(prefix, WITH_TORCH)?;
            host::output(Self(prefix.into()).pip_install().arg(LMDB)).map(drop)
        })
    }

    pub fn with_oldest_torch() -> Result<Self> {
        Self::from_conda("oldest-torch", OLDEST_TORCH)
    }

    pub fn with_newest_torch() -> Result<Self> {
        Self::from_conda("newest-torch", NEWEST_TORCH)
    }

    fn from_conda(name: &str, packages: &[&str]) -> Result<Self> {
        Self::cached(name, packages, |prefix| conda::create(prefix, packages))
    }

    /// The folder that holds all of it.
    pub fn prefix(&self) -> &Path {
        &self.0
    }

    fn cached(
        name: &str,
        contents: impl Hash,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        contents.hash(&mut hasher);
        let made = host::cached(&format!("{name}-{:08x}", hasher.finish() as u32), |prefix| {
            eprintln!("Installing {}, once", prefix.display());
            make(prefix)
        });
        made.map(Self)
    }

    /// Its Python, in the repository's top folder.
    pub fn python<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Command {
        let mut python = Command::new(self.0.join("bin/python"));
        python.args(args).current_dir(host::root()).env_remove("PYTHONPATH");
        python.env("PYTHONNOUSERSITE", "1");
        python
    }

    fn pip_install(&self) -> Command {
        self.python(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
    }

    /// The command that builds the package from `source`, with cargo's `profile`, and installs it
    /// alone in the folder `site`. All builds share one target folder.
    pub fn install(&self, source: &str, profile: &str, site: &Path) -> Result<Command> {
        if site.exists() {
            std::fs::remove_dir_all(site)?;
        }
        let mut pip = self.pip_install();
        pip.args(["--no-deps", "--target"]).arg(site).arg(source);
        with_cargo(pip, profile)
    }

    /// Puts the package's wheel into `folder`, with the wheels that it needs under Python 3.12.
    pub fn wheels(&self, folder: &Path) -> Result<()> {
        let pip = |command| self.python(["-m", "pip", command, "--quiet", "--no-deps"]);
        let mut build = with_cargo(pip("wheel"), "release")?;
        host::output(build.arg("--wheel-dir").arg(folder).arg("."))?;
        let needed = TOOLS.iter().filter(|it| it.starts_with("numpy") || it.starts_with("tqdm"));
        let mut download = pip("download");
        download.args(["--python-version=3.12", "--only-binary=:all:", "--dest"]).arg(folder);
        host::output(download.args(needed)).map(drop)
    }
}

/// Lets `pip` build the extension with cargo's `profile`.
fn with_cargo(mut pip: Command, profile: &str) -> Result<Command> {
    pip.env("MATURIN_PEP517_ARGS", format!("--profile {profile}"));
    pip.env("CARGO_TARGET_DIR", target()?);
    for (name, _) in cargo::command([]).get_envs() {
        pip.env_remove(name);
    }
    Ok(pip)
}

/// Where the extension is built and installed.
pub fn target() -> Result<PathBuf> {
    Ok(host::target()?.join("python"))
}

/// A cargo command in the extension's workspace. It can check the code with no Python installed.
pub fn cargo<'a>(args: impl IntoIterator<Item = &'a str>) -> Result<Command> {
    let mut cargo = cargo::command(args);
    cargo.current_dir(host::root().join("crates/pinhold-py"));
    cargo.env("CARGO_TARGET_DIR", target()?);
    cargo.env("PYO3_NO_PYTHON", "1").env("PYO3_BUILD_EXTENSION_MODULE", "1");
    Ok(cargo)
}
