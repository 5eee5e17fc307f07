//! pinhold as the cache of programs on libfabric and UCX, over TCP and over the guest's verbs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::c::says;
use super::guest::with_time_limit;
use super::hosts::{flags_for, newer_libraries};
use super::installed::{Installed, has_tools};
use crate::guest::{self, quote_path};
use crate::host;
use crate::test::Run;

const VERIFIED: &str = "every byte verified";
/// Threads, messages and turns: enough to check the bytes, and too few to measure a rate.
const FEW_MESSAGES: [&str; 3] = ["3", "8", "1"];

/// Soft-RoCE has short queues, and small ones start sooner under emulation.
const IN_THE_GUEST: &str = "set -e
export FI_PROVIDER=verbs FI_UNIVERSE_SIZE=4 FI_OFI_RXM_MSG_RX_SIZE=16 FI_OFI_RXM_BUFFER_SIZE=1024
export UCX_TLS=rc_verbs,ud_verbs UCX_IB_RX_QUEUE_LEN=128 UCX_IB_{RX,TX}_BUFS_GROW=128
export UCX_MODULES=ib UCX_IB_SEG_SIZE=1k UCX_IB_ALLOC=mmap UCX_WARN_UNUSED_ENV_VARS=n
";

pub fn all(run: &mut Run) -> Result<()> {
    if !has_tools(run, &["cc", "pkg-config"]) {
        return Ok(());
    }
    let installed = Installed::new()?;
    if !installed.has_packages(run, "libfabric ucx", "libfabric-dev libucx-dev") {
        return Ok(());
    }
    let (mut boot, mut script) = (with_time_limit("x86_64"), IN_THE_GUEST.to_owned());
    for (library, package) in [("fabric", "libfabric"), ("ucx", "ucx")] {
        let program = conformance(&installed, library, package)?;
        run.tests(&format!("conformance.c on {package}'s TCP"), &mut Command::new(&program));
        script += &format!("{} verbs\n", quote_path(&program)?);
    }

    let example = installed.compile("examples/fabric.c", "fabric", "pinhold libfabric", &[])?;
    for (name, hooks) in [("no hooks", String::new()), ("the hooks", installed.hooks())] {
        let mut tcp = Command::new(&example);
        tcp.args(["tcp", "127.0.0.1"]).env("LD_PRELOAD", hooks);
        says(run, &format!("fabric.c over TCP, with {name}"), &mut tcp, VERIFIED);
    }
    let hooks = quote_path(installed.hooks().as_ref())?;
    script += &format!("LD_PRELOAD={hooks} {} verbs\n", quote_path(&example)?);

    if let Some(prefix) = newer_libraries(run)? {
        let flags = flags_for(&prefix, "ucx")?;
        let flags = Vec::from_iter(flags.split_whitespace());
        let packages = "pinhold pinhold-hooks";
        let example = installed.compile("examples/ucx_threads.c", "threads", packages, &flags)?;
        let mut tcp = Command::new(&example);
        tcp.args(FEW_MESSAGES).env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo");
        says(run, "ucx_threads.c over TCP", &mut tcp, VERIFIED);
        script += &format!("{} {}\n", quote_path(&example)?, FEW_MESSAGES.join(" "));
        script += &rust_tests(run, &prefix, &mut boot)?;
    }
    if run.can(guest::prepare().map(drop)) {
        run.tests("over verbs, in the guest", boot.arg(script));
    }
    Ok(())
}

fn conformance(installed: &Installed, library: &str, package: &str) -> Result<PathBuf> {
    let loops = host::root().join("crates/pinhold-testkit/loops").display().to_string();
    let flags =
        [&format!("{loops}/{library}.c"), "-I", &loops, &format!("-D{}", library.to_uppercase())];
    let (name, packages) = (format!("conformance-{library}"), format!("pinhold {package}"));
    installed.compile("tests/conformance.c", &name, &packages, &flags)
}

/// The line that runs the registrars' Rust tests on the libraries under `prefix`. Other suites run
/// them on Debian's.
fn rust_tests(run: &mut Run, prefix: &Path, boot: &mut Command) -> Result<String> {
    let (build, libraries) = (run.build()?, prefix.join("lib"));
    let tests = build.tests().find(|test| test.name == "registrars").context("no such tests")?;
    for library in ["libfabric.so.1", "libucp.so.0"] {
        ensure!(libraries.join(library).exists(), "conda-forge's packages lack {library}");
    }
    let mut tcp = Command::new(&tests.path);
    tcp.args(["on_fabric", "on_ucx"]).env("LD_LIBRARY_PATH", &libraries);
    run.tests("the Rust tests on conda-forge's libraries, over TCP", &mut tcp);
    boot.arg("--share").arg(prefix).arg("--share").args(tests.path.parent());
    let (libraries, program) = (quote_path(&libraries)?, quote_path(&tests.path)?);
    Ok(format!("LD_LIBRARY_PATH={libraries} {program} --ignored guest_on_fabric guest_on_ucx\n"))
}
