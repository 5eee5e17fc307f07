//! The C library as it is installed, and building programs against it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::test::Run;
use crate::{host, install};

pub const WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-Wshadow", "-Werror"];

pub struct Installed {
    pub prefix: PathBuf,
    pub sources: PathBuf,
    /// Under the target folder, which the guest sees.
    pub programs: tempfile::TempDir,
}

impl Installed {
    pub fn new() -> Result<Self> {
        let prefix = install::for_checks()?;
        let programs = tempfile::tempdir_in(host::target()?.join("c"))?;
        Ok(Self { prefix, programs, sources: host::root().join("crates/pinhold-c") })
    }

    pub fn library(&self, name: &str) -> PathBuf {
        self.prefix.join("lib").join(name)
    }

    pub fn hooks(&self) -> String {
        self.library("libpinhold_hooks.so").display().to_string()
    }

    fn pkg_config(&self, arguments: &str) -> Result<String> {
        pkg_config(&self.library("pkgconfig"), arguments)
    }

    pub fn has_packages(&self, run: &mut Run, packages: &str, fix: &str) -> bool {
        let found = self.pkg_config(&format!("--exists {packages}")).is_ok();
        if !found {
            run.skip(format!("the programs that need {packages}: apt-get install {fix}"));
        }
        found
    }

    /// Builds `source` as a user would, with what pkg-config says to `packages`.
    pub fn compile(
        &self,
        source: &str,
        name: &str,
        packages: &str,
        flags: &[&str],
    ) -> Result<PathBuf> {
        let program = self.programs.path().join(name);
        let mut compile = compiler(source);
        compile.args(["-O1", "-g", "-pthread", "-o"]).arg(&program).arg(self.sources.join(source));
        compile.arg(format!("-Wl,-rpath,{}", self.library("").display())).args(flags);
        compile.args(self.pkg_config(&format!("--cflags --libs {packages}"))?.split_whitespace());
        host::output(&mut compile).with_context(|| format!("cannot build {name}"))?;
        Ok(program)
    }
}

/// Asks pkg-config, which looks in `folder` first.
pub fn pkg_config(folder: &Path, arguments: &str) -> Result<String> {
    let mut command = Command::new("pkg-config");
    host::output(command.args(arguments.split(' ')).env("PKG_CONFIG_PATH", folder))
}

pub fn compiler(source: &str) -> Command {
    let (name, standard) = if source.ends_with("pp") { ("c++", "c++17") } else { ("cc", "c99") };
    let mut compiler = Command::new(name);
    compiler.arg(format!("-std={standard}")).args(WARNINGS);
    compiler
}

pub fn has_tools(run: &mut Run, tools: &[&str]) -> bool {
    let missing = tools.iter().filter(|tool| host::find_program(tool).is_none());
    missing.map(|tool| run.skip(format!("{tool} is not installed"))).count() == 0
}
