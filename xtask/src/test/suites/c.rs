//! The C library and the hooks, as they are installed.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::installed::{Installed, WARNINGS, compiler, has_tools};
use super::{manual, xtask};
use crate::guest::{self, quote_path};
use crate::test::Run;
use crate::{host, install};

const JEMALLOC: &str = "libjemalloc.so.2";
/// jemalloc gives pages back at once, so that a stale entry would show.
const EAGER_JEMALLOC: &str = "dirty_decay_ms:0,muzzy_decay_ms:0";

pub fn library(run: &mut Run) -> Result<()> {
    let parts: [fn(&mut Run, &Installed) -> Result<()>; 11] = [
        symbols,
        headers,
        tests,
        good_guest,
        races,
        cmake,
        examples,
        never_stale,
        loading,
        other_programs,
        transports,
    ];
    if !has_tools(run, &["cc", "c++", "pkg-config", "nm"]) {
        return Ok(());
    }
    let installed = Installed::new()?;
    for part in parts {
        if let Err(error) = part(run, &installed) {
            run.fail(format!("{error:#}"));
        }
    }
    Ok(())
}

fn has_jemalloc(run: &mut Run) -> bool {
    let loaded = preloaded("cat".as_ref(), JEMALLOC).arg("/proc/self/maps").output();
    let found = loaded.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains(JEMALLOC));
    if !found {
        run.skip("the hooks with jemalloc: apt-get install libjemalloc2");
    }
    found
}

fn preloaded(program: &Path, libraries: &str) -> Command {
    let mut command = Command::new(program);
    command.env("LD_PRELOAD", libraries).env("MALLOC_CONF", EAGER_JEMALLOC);
    command
}

/// A step whose output must have `words`.
pub fn says(run: &mut Run, name: &str, command: &mut Command, words: &str) {
    if run.step(name, command).is_some_and(|output| !output.contains(words)) {
        run.fail(format!("{name}: it did not say {words:?}"));
    }
}

fn symbols(_: &mut Run, installed: &Installed) -> Result<()> {
    let header = fs::read_to_string(installed.prefix.join("include/pinhold.h"))?;
    let declarations = header.lines().filter(|line| line.starts_with("PINHOLD_API "));
    let names = declarations.filter_map(|line| line.split('(').next()?.rsplit([' ', '*']).next());
    let mut declared = Vec::from_iter(names);
    declared.sort_unstable();
    for library in ["libpinhold.so", "libpinhold.a"] {
        let exported = install::exported(&installed.library(library))?;
        ensure!(exported == declared, "{library} exports {exported:?}, not {declared:?}");
    }
    let mut readelf = Command::new("readelf");
    let dynamic = host::output(readelf.arg("--dynamic").arg(installed.library("libpinhold.so")))?;
    ensure!(dynamic.contains(install::SONAME), "libpinhold.so lacks its soname");
    for licence in install::LICENCES {
        ensure!(installed.prefix.join("share/doc/pinhold").join(licence).exists(), "no {licence}");
    }
    Ok(())
}

fn headers(run: &mut Run, installed: &Installed) -> Result<()> {
    for (header, language) in [("pinhold.h", "c"), ("pinhold.h", "cpp"), ("pinhold.hpp", "cpp")] {
        let source = format!("alone.{language}");
        fs::write(installed.programs.path().join(&source), format!("#include <{header}>\n"))?;
        let mut compile = compiler(&source);
        compile.args(["-pedantic", "-Wconversion", "-fsyntax-only", &source, "-I"]);
        compile.arg(installed.prefix.join("include")).current_dir(&installed.programs);
        run.step(&format!("{header} alone, in {source}"), &mut compile);
    }
    Ok(())
}

fn tests(run: &mut Run, installed: &Installed) -> Result<()> {
    for file in ["memory.c", "arena.c", "input.c", "transport.c", "monitoring.c", "owners.cpp"] {
        for (variant, flags) in [("", &[][..]), (" with AddressSanitizer", &["-fsanitize=address"])]
        {
            let program = installed.compile(&format!("tests/{file}"), "test", "pinhold", flags)?;
            run.tests(&format!("{file}{variant}"), &mut Command::new(program));
        }
    }
    Ok(())
}

fn good_guest(run: &mut Run, installed: &Installed) -> Result<()> {
    if installed.has_packages(run, "liburing", "liburing-dev") {
        let archive = installed.library("libpinhold.a").display().to_string();
        let statically = [archive.as_str(), "-Wl,--as-needed"];
        for (name, how, flags) in [("", "", &[][..]), (", static", "--static ", &statically)] {
            let packages = format!("{how}pinhold liburing");
            let program = installed.compile("tests/host.c", "host", &packages, flags)?;
            run.tests(&format!("host.c{name}"), &mut Command::new(program));
        }
    }
    let build = |name, packages, flags: &[&str]| {
        let flags = [&["-Wl,--no-as-needed"], flags].concat();
        installed
            .compile("tests/neighbour.c", name, packages, &flags)
            .map(|it| it.display().to_string())
    };
    let inner = build("libinner.so", "pinhold", &["-DINNER", "-shared", "-fPIC"])?;
    let outer = build("libouter.so", "pinhold", &["-DOUTER", "-shared", "-fPIC", &inner])?;
    let flags = ["-fno-pie", "-no-pie", &outer, &installed.hooks(), &inner];
    let plugin = build("libplugin.so", "pinhold", &["-DPLUGIN", "-shared", "-fPIC"])?;
    let program = build("neighbour", "pinhold pinhold-hooks", &flags)?;
    run.tests("neighbour.c", Command::new(program).arg(plugin));
    if has_tools(run, &["valgrind"]) {
        let program = installed.compile("examples/first.c", "first", "pinhold", &[])?;
        let mut valgrind = Command::new("valgrind");
        run.step(
            "Valgrind finds no error",
            valgrind.args(["-q", "--error-exitcode=1"]).arg(program),
        );
    }
    Ok(())
}

fn races(run: &mut Run, installed: &Installed) -> Result<()> {
    if !has_tools(run, &["setarch"]) {
        return Ok(());
    }
    let archive = installed.library("libpinhold.a").display().to_string();
    for (name, packages, flags) in [
        ("", "pinhold", &[][..]),
        (", with the hooks", "pinhold pinhold-hooks", &[]),
        (", static", "--static pinhold", &[archive.as_str(), "-Wl,--as-needed"]),
    ] {
        let flags = [flags, &["-fsanitize=thread"]].concat();
        let program = installed.compile("tests/races.c", "races", packages, &flags)?;
        // GCC's sanitizer cannot bear as much randomness in addresses as new kernels give.
        let mut command = Command::new("setarch");
        run.tests(&format!("races.c with ThreadSanitizer{name}"), command.arg("-R").arg(program));
    }
    Ok(())
}

fn cmake(run: &mut Run, installed: &Installed) -> Result<()> {
    if has_tools(run, &["cmake", "make"]) {
        let folder = installed.programs.path().join("cmake");
        let mut configure = Command::new("cmake");
        configure.arg("-S").arg(installed.sources.join("tests/cmake")).arg("-B").arg(&folder);
        host::output(configure.env("CMAKE_PREFIX_PATH", &installed.prefix))?;
        host::output(Command::new("cmake").arg("--build").arg(&folder))?;
        for name in ["with_pinhold", "with_static"] {
            says(
                run,
                &format!("CMake: {name}"),
                &mut Command::new(folder.join(name)),
                "9 fast hits",
            );
        }
    }
    Ok(())
}

/// The manual's C, C++ and CMake, and its commands, which may use the library too.
fn examples(run: &mut Run, installed: &Installed) -> Result<()> {
    if !(installed.has_packages(run, "liburing", "liburing-dev")
        && has_tools(run, &["cmake", "make"]))
    {
        return Ok(());
    }
    let server = installed.compile("examples/first.c", "server", "pinhold", &[])?;
    let build = run.build()?;
    let programs = build.program("pinhold")?.parent().expect("it lies in a folder").to_owned();
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([programs].into_iter().chain(env::split_paths(&path)))?;
    for page in manual::pages()? {
        let (folder, arenas) = (tempfile::tempdir()?, manual::folder_for_arenas()?);
        let put = |name: &str, text: &str| fs::write(folder.path().join(name), text);
        fs::copy(&server, folder.path().join("server"))?;
        fs::copy(installed.sources.join("examples/first.c"), folder.path().join("server.c"))?;
        for name in ["FILE", "SOME_FILE"] {
            put(name, &"Any file will do.\n".repeat(10_000))?;
        }
        for block in &page.blocks {
            let script = match block.language {
                "sh" => block.commands(),
                "c" | "cpp" => {
                    let source = format!("example.{}", block.language);
                    put(&source, &format!("#line {} {:?}\n{}", block.line, page.name, block.text))?;
                    let compiler = if block.language == "c" { "cc" } else { "c++ -std=c++17" };
                    let libraries = "$(pkg-config --cflags --libs pinhold liburing)";
                    format!("{compiler} {} {source} {libraries}; ./a.out", WARNINGS.join(" "))
                }
                "cmake" => {
                    put("CMakeLists.txt", &block.text)?;
                    "cmake -B build; cmake --build build; build/server".into()
                }
                _ => continue,
            };
            if script.is_empty() || script.contains(JEMALLOC) && !has_jemalloc(run) {
                continue;
            }
            let mut shell = Command::new("bash");
            shell.args(["-euxo", "pipefail", "-c", &script]).current_dir(&folder);
            shell.env("PATH", &path).env("PINHOLD_DIR", arenas.path());
            shell.env("PKG_CONFIG_PATH", installed.library("pkgconfig"));
            shell.env("LD_LIBRARY_PATH", installed.library(""));
            shell.env("CMAKE_PREFIX_PATH", &installed.prefix);
            run.step(&format!("{}:{}", page.name, block.line), &mut shell);
        }
    }
    Ok(())
}

fn never_stale(run: &mut Run, installed: &Installed) -> Result<()> {
    if !installed.has_packages(run, "liburing", "liburing-dev") {
        return Ok(());
    }
    let build = |name, more, flags| {
        installed.compile("tests/stale.c", name, &format!("pinhold liburing{more}"), flags)
    };
    let (plain, linked) = (build("stale", "", &[])?, build("stale-linked", " pinhold-hooks", &[])?);
    let sanitized = build("stale-sanitized", " pinhold-hooks", &["-fsanitize=address"])?;
    let hooks = installed.hooks();
    let both = format!("{hooks} {JEMALLOC}");
    let mut variants = vec![
        ("with no hooks", &plain, "", "unhooked"),
        ("with the hooks preloaded", &plain, &hooks, "hooked"),
        ("with the hooks linked", &linked, "", "hooked"),
        ("with the hooks behind AddressSanitizer", &sanitized, "", "unhooked"),
    ];
    if has_jemalloc(run) {
        variants.push(("with the hooks over jemalloc", &plain, &both, "hooked"));
        variants.push(("with the hooks behind jemalloc", &linked, JEMALLOC, "unhooked"));
    }
    for (name, program, libraries, expected) in variants {
        run.step(&format!("never stale {name}"), preloaded(program, libraries).arg(expected));
    }
    Ok(())
}

fn loading(run: &mut Run, installed: &Installed) -> Result<()> {
    let archive = installed.library("libpinhold.a").display().to_string();
    let flags = ["-fno-pie", "-no-pie", &archive, "-Wl,--as-needed"];
    let program = installed.compile("tests/loading.c", "loading", "--static pinhold", &flags)?;
    let hooks = installed.hooks();
    run.tests("two copies", preloaded(&program, &hooks).arg("preloaded"));
    says(
        run,
        "hooks loaded too late",
        Command::new(&program).arg("late"),
        "libc.so.6\" has its own",
    );
    if has_jemalloc(run) {
        let mut behind = preloaded(&program, &format!("{JEMALLOC} {hooks}"));
        says(run, "an allocator in front", behind.arg("behind"), "libjemalloc.so.2\" has its own");
    }
    let command = run.build()?.program("pinhold")?.to_owned();
    says(run, "doctor", preloaded(&command, &hooks).arg("doctor"), "the hooks are in use");
    let mut late = preloaded(&command, &format!("libc.so.6 {hooks}"));
    says(
        run,
        "doctor, with the hooks too late",
        late.arg("doctor"),
        "Put them first in LD_PRELOAD",
    );
    let mut rust = preloaded(run.build()?.program("rust_under_hooks")?, &hooks);
    says(run, "a Rust program", &mut rust, "9 fast hits");
    Ok(())
}

fn other_programs(run: &mut Run, installed: &Installed) -> Result<()> {
    if !has_tools(run, &["python3", "gcc", "git"]) {
        return Ok(());
    }
    let work = |libraries: &str| {
        let folder = tempfile::tempdir()?;
        let mut script = preloaded("bash".as_ref(), libraries);
        host::finish(script.arg(installed.sources.join("tests/programs.sh")).current_dir(&folder))
    };
    let (usual, hooks) = (work("")?, installed.hooks());
    ensure!(usual.status.success(), "programs.sh fails with no hooks: {usual:?}");
    let over_jemalloc = has_jemalloc(run).then(|| format!("{hooks} {JEMALLOC}"));
    for libraries in [hooks].into_iter().chain(over_jemalloc) {
        let hooked = work(&libraries)?;
        ensure!(hooked == usual, "with {libraries}, programs.sh gives {hooked:?}, not {usual:?}");
    }
    Ok(())
}

fn transports(run: &mut Run, installed: &Installed) -> Result<()> {
    if installed.has_packages(run, "ucx", "libucx-dev") {
        let program = installed.compile("examples/ucx.c", "ucx", "pinhold ucx", &[])?;
        says(run, "UCX as the registrar", &mut Command::new(program), "every byte verified");
    }
    if !installed.has_packages(run, "libibverbs", "libibverbs-dev") {
        return Ok(());
    }
    let packages = "pinhold pinhold-hooks libibverbs";
    let program = installed.compile("examples/rendezvous.c", "rendezvous", packages, &[])?;
    let opener = installed.compile("tests/transport.c", "opener", "pinhold", &[])?;
    match guest::prepare() {
        Ok(_) => {
            let script =
                format!("{} verbs && {} rxe0 1", quote_path(&opener)?, quote_path(&program)?);
            says(
                run,
                "opening a device, and HPX's protocol on verbs",
                xtask(["guest"]).arg(script),
                "every byte verified",
            );
        }
        Err(why) => run.skip(format!("{why:#}")),
    }
    Ok(())
}
