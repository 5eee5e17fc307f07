//! The programs that test pinhold on CUDA's driver, and the simulated driver.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{conda, host, install};

/// In `crates/pinhold-c/tests`. They run on any driver.
pub const TESTS: [&str; 2] = ["cuda_rules", "cuda_memory"];

/// NVIDIA's header and its stub of the driver: under 5 MiB, and no more of the toolkit.
pub struct Toolkit(PathBuf);

impl Toolkit {
    pub fn check_machine() -> Result<()> {
        ensure!(ARCH == "x86_64", "CUDA's test programs are built on x86-64 only");
        let needs = [
            ("gcc", host::find_program("cc").is_some()),
            ("libibverbs-dev", Path::new("/usr/include/infiniband/verbs.h").exists()),
        ];
        host::require_packages("CUDA's tests", &needs)?;
        conda::check_machine("CUDA's header")
    }

    pub fn install() -> Result<Self> {
        Self::check_machine()?;
        let packages =
            ["--no-deps", "cuda-cudart-dev_linux-64=13.2", "cuda-driver-dev_linux-64=13.2"];
        Ok(Self(conda::cached("cuda-13.2", &packages)?.join("targets/x86_64-linux")))
    }

    pub fn headers(&self) -> PathBuf {
        self.0.join("include")
    }

    pub fn stub(&self) -> PathBuf {
        self.0.join("lib/stubs/libcuda.so")
    }

    /// Builds programs into `folder`. They have pinhold inside, and need only `libcuda.so.1`.
    pub fn compile(&self, names: &[&str], folder: &Path) -> Result<()> {
        let (prefix, sources) =
            (install::for_checks()?, host::root().join("crates/pinhold-c/tests"));
        for name in names {
            let mut cc = Command::new("cc");
            cc.args(["-std=gnu11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-O2", "-pthread"]);
            cc.arg("-isystem").arg(self.headers()).arg("-I").arg(prefix.join("include"));
            cc.arg("-o").arg(folder.join(name)).arg(sources.join(format!("{name}.c")));
            cc.arg(prefix.join("lib/libpinhold.a")).arg(self.stub()).args(["-ldl", "-lm"]);
            host::output(&mut cc).with_context(|| format!("cannot build {name}"))?;
        }
        Ok(())
    }
}

/// Builds the simulated libraries into `folder`.
pub fn build_fakes(folder: &Path) -> Result<()> {
    let script = host::root().join("crates/pinhold-testkit/gpu/build.sh");
    host::output(Command::new("sh").arg(script).arg(folder)).map(drop)
}
