//! Builds the C libraries, and puts them under a prefix with their headers and package files.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{cargo, host};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// As `crates/pinhold-c/build.rs` sets it. It changes only if old programs would break.
pub const SONAME: &str = "libpinhold.so.0";
/// Every package carries both.
pub const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(clap::Args)]
pub struct Args {
    /// Where include/, lib/ and share/ go. Nothing records it, so the folder can be moved or packaged
    #[arg(long, value_name = "FOLDER", default_value = "/usr/local")]
    prefix: PathBuf,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    install(&args.prefix)?;
    println!("Installed libpinhold {VERSION} under {}", args.prefix.display());
    Ok(ExitCode::SUCCESS)
}

/// Installs afresh under the target folder, for the suites and the benchmark. Returns the prefix.
pub fn for_checks() -> Result<PathBuf> {
    let prefix = host::target()?.join("c/prefix");
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    install(&prefix).map(|()| prefix)
}

fn install(prefix: &Path) -> Result<()> {
    let (built, source) = (build()?, host::root().join("crates/pinhold-c"));
    let shared = format!("libpinhold.so.{VERSION}");
    let place = |path: &str, make: &dyn Fn(&Path) -> Result<()>| {
        let path = prefix.join(path);
        replace(&path, make).with_context(|| {
            format!("cannot install {}. Choose a --prefix that you may write", path.display())
        })
    };
    let file = |path: &str, bytes: Vec<u8>, mode| {
        place(path, &|new| {
            fs::write(new, &bytes)?;
            Ok(fs::set_permissions(new, fs::Permissions::from_mode(mode))?)
        })
    };
    file(&format!("lib/{shared}"), fs::read(built.join("libpinhold_c.so"))?, 0o755)?;
    place(&format!("lib/{SONAME}"), &|new| Ok(symlink(&shared, new)?))?;
    place("lib/libpinhold.so", &|new| Ok(symlink(SONAME, new)?))?;
    file("lib/libpinhold.a", archive(&built)?, 0o644)?;
    file("lib/libpinhold_hooks.so", fs::read(built.join("libpinhold_hooks.so"))?, 0o755)?;
    for licence in LICENCES {
        file(
            &format!("share/doc/pinhold/{licence}"),
            fs::read(host::root().join(licence))?,
            0o644,
        )?;
    }
    for (from, to, names) in [
        ("include", "include", ["pinhold.h", "pinhold.hpp"]),
        ("pkg", "lib/pkgconfig", ["pinhold.pc", "pinhold-hooks.pc"]),
        ("pkg", "lib/cmake/pinhold", ["pinholdConfig.cmake", "pinholdConfigVersion.cmake"]),
    ] {
        for name in names {
            let text = fs::read_to_string(source.join(from).join(name))?;
            file(&format!("{to}/{name}"), text.replace("@VERSION@", VERSION).into(), 0o644)?;
        }
    }
    Ok(())
}

/// Renames a new file into place, since writing into a library would crash the programs that use it.
fn replace(path: &Path, make: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
    let folder = path.parent().expect("it lies under the prefix");
    fs::create_dir_all(folder)?;
    let scratch = tempfile::tempdir_in(folder)?;
    make(&scratch.path().join("new"))?;
    Ok(fs::rename(scratch.path().join("new"), path)?)
}

/// The flags change every crate's build, so this one has a target folder of its own.
pub fn build() -> Result<PathBuf> {
    let target = host::target()?.join("c");
    // A hot call is a few cache lines of code, and is faster if it starts on one.
    let own_flags = " --cfg initial_exec -Cllvm-args=-align-all-functions=6";
    let flags = env::var("RUSTFLAGS").unwrap_or_default() + own_flags;
    let mut cargo =
        cargo::command(["build", "--release", "-p", "pinhold-c", "-p", "pinhold-hooks"]);
    cargo.env("RUSTFLAGS", flags).env("CARGO_TARGET_DIR", &target);
    cargo.env("CARGO_PROFILE_RELEASE_LTO", "fat").env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1");
    cargo::Build::by(&mut cargo)?;
    Ok(target.join("release"))
}

/// Cargo's archive also exports Rust's run-time, which would clash with another Rust library's.
/// This one is a single object, whose only global symbols are the header's.
fn archive(built: &Path) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let run = |tool: &mut Command| {
        host::output(tool.current_dir(&scratch)).context("cannot make libpinhold.a with binutils")
    };
    let exported = exported(&built.join("libpinhold_c.so"))?;
    let each =
        |option: &str| Vec::from_iter(exported.iter().map(|name| format!("{option}={name}")));
    let mut link = Command::new("ld");
    link.args(["--relocatable", "--force-group-allocation", "--strip-debug", "-o", "pinhold.o"]);
    run(link.args(each("--undefined")).arg(built.join("libpinhold_c.a")))?;
    let mut hide = Command::new("objcopy");
    hide.args(["--remove-section=.llvmbc", "--remove-section=.llvmcmd", "pinhold.o"]);
    run(hide.args(each("--keep-global-symbol")))?;
    run(Command::new("ar").args(["rcsD", "libpinhold.a", "pinhold.o"]))?;
    Ok(fs::read(scratch.path().join("libpinhold.a"))?)
}

/// The symbols that a shared or static library defines for others, in order.
pub fn exported(library: &Path) -> Result<Vec<String>> {
    let mut nm = Command::new("nm");
    nm.args(["--extern-only", "--defined-only", "--portability"]);
    if library.extension().is_none_or(|extension| extension != "a") {
        nm.arg("--dynamic");
    }
    let listing = host::output(nm.arg(library))?;
    let symbols = listing.lines().filter(|line| !line.ends_with(':'));
    let mut names = Vec::from_iter(symbols.filter_map(|line| Some(line.split_once(' ')?.0.into())));
    names.sort();
    Ok(names)
}
