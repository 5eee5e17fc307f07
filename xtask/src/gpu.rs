//! The bundle that tests pinhold on a GPU, and the simulated driver that stands in for one.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::python::Environment;
use crate::{conda, host, install};

/// In `crates/pinhold-c/tests`. They run on any driver.
const PROGRAMS: [&str; 4] = ["cuda_present", "cuda_rules", "cuda_memory", "cuda_rows"];
const MAX_BUNDLE_LEN: u64 = 50 << 20;

pub fn main() -> Result<ExitCode> {
    let folder = host::target()?.join("gpu-bundle");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    Toolkit::install()?.bundle_without_wheels(&folder)?;
    Environment::tools()?.wheels(&folder.join("wheels"))?;
    let len = len_of(&folder)?;
    ensure!(len < MAX_BUNDLE_LEN, "the bundle has grown to {} MiB", len >> 20);
    println!(
        "Copy {} ({} MiB) to a machine with a GPU, and run its run.sh.",
        folder.display(),
        len >> 20
    );
    Ok(ExitCode::SUCCESS)
}

fn len_of(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| len_of(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len()),
    }
}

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

    /// Puts the scripts and programs into `folder`. Those have pinhold inside, and need only
    /// `libcuda.so.1`.
    pub fn bundle_without_wheels(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for name in ["run.sh", "on_gpu.py"] {
            fs::copy(host::root().join("xtask/gpu-bundle").join(name), folder.join(name))?;
        }
        let (prefix, sources) =
            (install::for_checks()?, host::root().join("crates/pinhold-c/tests"));
        for name in PROGRAMS {
            let mut cc = Command::new("cc");
            cc.args(["-std=gnu11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-O2", "-pthread"]);
            cc.arg("-isystem").arg(self.headers()).arg("-I").arg(prefix.join("include"));
            cc.arg("-o").arg(folder.join(name)).arg(sources.join(format!("{name}.c")));
            cc.arg(prefix.join("lib/libpinhold.a")).arg("-Wl,--as-needed").arg(self.stub());
            cc.args(["-ldl", "-lm"]);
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
