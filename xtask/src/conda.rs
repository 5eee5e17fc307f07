//! Packages from conda-forge, which micromamba installs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::host;

/// Fails, and says that `what` needs it, if this machine has no micromamba.
pub fn check_machine(what: &str) -> Result<()> {
    let found = host::find_program("micromamba").is_some();
    ensure!(found, "micromamba, which installs {what}, is not on PATH");
    Ok(())
}

/// Makes an environment at `prefix`. `packages` may also have micromamba's options.
pub fn create(prefix: &Path, packages: &[impl AsRef<OsStr>]) -> Result<()> {
    let mut micromamba = host::command("micromamba");
    micromamba.args(["create", "--yes", "--override-channels", "--channel", "conda-forge"]);
    host::output(micromamba.arg("--prefix").arg(prefix).args(packages)).map(drop)
}

/// The prefix of the environment `name` in the user's cache, which is made on first use.
pub fn cached(name: &str, packages: &[impl AsRef<OsStr>]) -> Result<PathBuf> {
    host::cached(name, |prefix| {
        eprintln!("Installing {name} from conda-forge, once");
        create(prefix, packages)
    })
}
