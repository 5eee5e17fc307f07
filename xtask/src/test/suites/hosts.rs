//! pinhold beside libraries that have registration caches of their own, on the guest's verbs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::guest::with_time_limit;
use super::installed::{Installed, has_tools, pkg_config};
use crate::conda;
use crate::guest::{self, quote, quote_path};
use crate::test::Run;

const FROM_CONDA: [&str; 2] = ["openmpi=5.0.11", "ucx=1.22.0"];

struct Host {
    name: &'static str,
    /// In `tests/hosts`.
    source: &'static str,
    /// Its name for pkg-config.
    package: &'static str,
    /// The library that installs its memory hooks, which pkg-config may leave out.
    patcher: &'static str,
    /// Debian's package. Without one, it comes from conda-forge.
    debian: Option<&'static str>,
    modes: &'static [Mode],
}

/// A way to run a host. It runs in each of `links`, in both orders, with and without the hooks.
struct Mode {
    setting: &'static str,
    links: &'static [Link],
    effect: Effect,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    /// The host comes before the C library in the order of loading.
    Direct,
    /// A library of the program's needs it, so it comes after the C library.
    Indirect,
    /// That library is opened with `RTLD_LOCAL`.
    Dlopen,
    /// A library that needs that one is opened so, which puts the host after the C library again.
    DlopenIndirect,
}

/// What the host does to pinhold's witnesses.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Nothing,
    /// It calls the C library round the hooks, which must give up and say so.
    BypassesHooks,
    /// Only one userfaultfd can have a range, so pinhold cannot watch what the host had first.
    TakesUserfaultfd,
}

const EVERY_LINK: &[Link] = &[Link::Direct, Link::Indirect, Link::Dlopen, Link::DlopenIndirect];
const USUAL: Mode = Mode { setting: "", links: EVERY_LINK, effect: Effect::Nothing };
const USERFAULTFD: Mode = Mode {
    setting: "FI_MR_CACHE_MONITOR=userfaultfd",
    links: &[Link::Direct],
    effect: Effect::TakesUserfaultfd,
};
const RELOC: Mode =
    Mode { setting: "UCX_MEM_MMAP_HOOK_MODE=reloc", effect: Effect::BypassesHooks, ..USUAL };
/// Open MPI sends through UCX, whose cache then hears of unmaps from Open MPI's hooks alone.
const OWN_HOOKS: Mode = Mode { setting: "UCX_MEM_MMAP_HOOK_MODE=none", ..USUAL };

const UCX: Host = Host {
    name: "conda-forge's UCX",
    source: "ucx.c",
    package: "ucx",
    patcher: "ucm",
    debian: None,
    modes: &[USUAL, RELOC],
};
const OPEN_MPI: Host = Host {
    name: "conda-forge's Open MPI",
    source: "mpi.c",
    package: "ompi-c",
    patcher: "open-pal",
    debian: None,
    modes: &[OWN_HOOKS, Mode { links: &[Link::Direct], ..USUAL }],
};
const HOSTS: [Host; 5] = [
    Host {
        name: "Debian's libfabric",
        source: "fabric.c",
        package: "libfabric",
        patcher: "fabric",
        debian: Some("libfabric-dev"),
        modes: &[USUAL, USERFAULTFD],
    },
    Host {
        name: "Debian's UCX",
        debian: Some("libucx-dev"),
        // After the C library, UCX 1.13 deadlocks in its own malloc in that mode, also by itself.
        modes: &[USUAL, Mode { links: &[Link::Direct], ..RELOC }],
        ..UCX
    },
    UCX,
    Host {
        name: "Debian's Open MPI",
        debian: Some("libopenmpi-dev"),
        // Its hooks are in a plug-in, which it opens itself however it was loaded.
        modes: &[Mode { links: &[Link::Direct, Link::DlopenIndirect], ..OWN_HOOKS }],
        ..OPEN_MPI
    },
    OPEN_MPI,
];

pub fn all(run: &mut Run) -> Result<()> {
    if !(has_tools(run, &["cc", "pkg-config"]) && run.can(guest::prepare().map(drop))) {
        return Ok(());
    }
    let installed = Installed::new()?;
    if !installed.has_packages(run, "liburing", "liburing-dev") {
        return Ok(());
    }
    let mut boot = with_time_limit("x86_64");
    let conda = newer_libraries(run)?;
    if let Some(prefix) = &conda {
        boot.arg("--share").arg(prefix);
    }
    let mut script = format!(". {}\n", quote_path(&installed.sources.join("tests/hosts/run.sh"))?);
    for (number, host) in HOSTS.iter().enumerate() {
        let prefix = match (host.debian, &conda) {
            (Some(fix), _) if installed.has_packages(run, host.package, fix) => Path::new("/usr"),
            (None, Some(prefix)) => prefix,
            _ => continue,
        };
        let built = Built::new(&installed, host, prefix, number)?;
        for mode in host.modes {
            for &link in mode.links {
                script += &cases(host, mode, link, &built, &installed.hooks())?;
            }
        }
    }
    run.tests("in the guest", boot.arg(script + "report"));
    Ok(())
}

/// The prefix of the newer Open MPI, UCX and libfabric, unless this machine cannot fetch them.
pub fn newer_libraries(run: &mut Run) -> Result<Option<PathBuf>> {
    let can = run.can(conda::check_machine("Open MPI 5 and the newer UCX"));
    can.then(install_newer_libraries).transpose()
}

pub fn install_newer_libraries() -> Result<PathBuf> {
    conda::cached(&FROM_CONDA.join("-").replace('=', "-"), &FROM_CONDA)
}

/// The compiler's flags for `package` under `prefix`.
pub fn flags_for(prefix: &Path, package: &str) -> Result<String> {
    let ask = |what: &str| pkg_config(&prefix.join("lib/pkgconfig"), &format!("{what} {package}"));
    // As system headers, the package's own cause no warnings.
    let headers = ask("--cflags")?.replace("-I/", "-isystem /");
    Ok(format!("{headers} -Wl,-rpath,{} {}", ask("--variable=libdir")?.trim_end(), ask("--libs")?))
}

/// The driver for each [`Link`], and the libraries in between.
struct Built {
    direct: PathBuf,
    indirect: PathBuf,
    opener: PathBuf,
    middle: PathBuf,
    outer: PathBuf,
}

impl Built {
    fn new(installed: &Installed, host: &Host, prefix: &Path, number: usize) -> Result<Self> {
        let flags = format!("{} -l{}", flags_for(prefix, host.package)?, host.patcher);
        let flags = Vec::from_iter(flags.split_whitespace());

        let compile = |source: &str, name: &str, packages, flags: &[&[&str]]| {
            // Or the linker would drop the libraries that the driver does not call.
            let flags =
                [&["-Wl,--no-as-needed"], &flags.concat()[..], &["-Wl,--as-needed"]].concat();
            let (source, name) = (format!("tests/hosts/{source}"), format!("{number}-{name}"));
            installed.compile(&source, &name, packages, &flags)
        };
        let driver = |name, flags: &[&[&str]]| compile("driver.c", name, "pinhold liburing", flags);
        let source = installed.sources.join("tests/hosts").join(host.source).display().to_string();
        let middle =
            compile(host.source, "middle.so", "pinhold", &[&["-shared", "-fPIC"], &flags])?;
        let needs_middle = [middle.to_str().context("the target folder is not UTF-8")?, "-lc"];
        Ok(Self {
            direct: driver("direct", &[&[&source], &flags])?,
            indirect: driver("indirect", &[&needs_middle])?,
            opener: driver("opener", &[])?,
            outer: compile("outer.c", "outer.so", "pinhold", &[&["-shared"], &needs_middle])?,
            middle,
        })
    }
}

/// The four calls of `check` in `run.sh`: both orders, with and without the hooks.
fn cases(host: &Host, mode: &Mode, link: Link, built: &Built, hooks: &str) -> Result<String> {
    let (how, program, library) = match link {
        Link::Direct => ("linked", &built.direct, String::new()),
        Link::Indirect => ("through a library", &built.indirect, String::new()),
        Link::Dlopen => ("by dlopen", &built.opener, quote_path(&built.middle)?),
        Link::DlopenIndirect => {
            ("by dlopen through a library", &built.opener, quote_path(&built.outer)?)
        }
    };
    let (setting, program, mut script) = (mode.setting, quote_path(program)?, String::new());
    for (hooked, with, preload) in [(false, "no hooks", ""), (true, "hooks", hooks)] {
        for first in ["pinhold", "host"] {
            let (witness, log) = match (hooked, mode.effect) {
                (true, Effect::BypassesHooks) => ("watched", "warns"),
                (true, _) => ("tracked", "silent"),
                (false, Effect::TakesUserfaultfd) if first == "host" => ("none", "silent"),
                (false, _) => ("watched", "silent"),
            };
            let name = format!("{} {how}, {with}, {first} first {setting}", host.name);
            let (name, preload) = (quote(name.trim_end()), quote(preload));
            script += &format!("check {name} {log} LD_PRELOAD={preload} {setting} ");
            script += &format!("{program} {first} {witness} {library}\n");
        }
    }
    Ok(script)
}
