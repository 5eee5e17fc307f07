//! Runs a command with the little that most users' processes are allowed.

mod mounts;
mod seccomp;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io, ptr};

use anyhow::{Context, Result};

use crate::host;

const NOBODY: u32 = 65534;
const LOCKABLE_BYTES: libc::rlim_t = 8 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Not root, with 8 MiB of lockable memory
    User,
    /// Also a 64 MiB /dev/shm, and EPERM from io_uring, userfaultfd and the NUMA calls
    Container,
}

#[derive(clap::Args)]
pub struct Args {
    mode: Mode,
    /// Another folder that the command may reach, besides the repository, the target folder and
    /// the current one
    #[arg(long, value_name = "FOLDER")]
    share: Vec<PathBuf>,
    /// A program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Confines this process, which has one thread, and replaces it with the command.
pub fn main(args: &Args) -> Result<ExitCode> {
    let name = Path::new(&args.command[0]);
    let is_path = name.components().count() > 1;
    let program =
        if is_path { name.exists().then(|| name.into()) } else { host::find_program(name) };
    let program = program.with_context(|| format!("cannot find the program {name:?}"))?;
    let mut command = Command::new(&program);
    command.arg0(name).args(&args.command[1..]);

    // SAFETY: `geteuid` takes nothing and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    or_say("8 MiB of lockable memory", limit_locked_memory());
    if args.mode == Mode::Container {
        or_say("a 64 MiB /dev/shm", mounts::shrink_dev_shm(is_root));
        or_say("refusing system calls", seccomp::refuse_like_a_container());
    }
    if is_root {
        or_say("a way into closed folders", open_the_way(&program, &args.share));
        become_nobody().context("cannot give up root")?;
        command.env("HOME", "/tmp").env_remove("TMPDIR");
    }
    Err(command.exec()).with_context(|| format!("cannot run {program:?} as an ordinary user"))
}

/// Says which part of the confinement this machine cannot give, in the form of a skipped test.
fn or_say(part: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("SKIPPED {part}: {error:#}");
    }
}

/// The error of a system call that returned `result`, if it failed.
fn check(result: libc::c_int) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn limit_locked_memory() -> Result<()> {
    let limit = libc::rlimit { rlim_cur: LOCKABLE_BYTES, rlim_max: LOCKABLE_BYTES };
    // SAFETY: the call only reads `limit`.
    check(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) })
        .context("the hard limit is lower (ulimit -Hl)")
}

/// Lets `nobody` reach the program, the project and `shared` by their paths, even under `/root`.
fn open_the_way(program: &Path, shared: &[PathBuf]) -> Result<()> {
    let here = env::current_dir()?;
    let paths = host::project_folders()?.into_iter().chain([PathBuf::from(program)]);
    mounts::reveal(paths.chain(shared.iter().cloned()))?;
    Ok(env::set_current_dir(here)?)
}

fn become_nobody() -> io::Result<()> {
    // SAFETY: an empty list of groups is never read, and the other calls take only numbers.
    unsafe {
        check(libc::setgroups(0, ptr::null()))?;
        check(libc::setgid(NOBODY))?;
        check(libc::setuid(NOBODY))
    }
}
