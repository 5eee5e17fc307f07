//! The public interfaces, as lines of text that are compared with the snapshots in `api/`.

mod c;
mod rust;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::host;

/// Each line stands alone, so their order means nothing.
type Lines = BTreeSet<String>;

/// Ends the line of a struct's size. Earlier sizes stay recorded, since programs still pass them.
const CAN_GROW: &str = ", can grow";

/// An interface that is promised for good.
pub struct Interface {
    /// Its snapshot, from the top folder.
    pub file: &'static str,
    /// What it takes to list it, besides cargo.
    pub tools: &'static [&'static str],
    list: fn() -> Result<Lines>,
}

pub const INTERFACES: [Interface; 2] = [
    Interface { file: "api/rust.txt", tools: &[], list: rust::library },
    Interface { file: "api/c.txt", tools: &["c++", "nm"], list: c::installed },
];

#[derive(clap::Args)]
pub struct Args {
    /// Also record what was removed or changed, which breaks released programs
    #[arg(long)]
    allow_breaking: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    for Interface { file, list, .. } in INTERFACES {
        record(&host::root().join(file), &list()?, args.allow_breaking).context(file)?;
        println!("Recorded {file}");
    }
    Ok(ExitCode::SUCCESS)
}

impl Interface {
    /// Fails unless the interface is as recorded.
    pub fn check(&self) -> Result<()> {
        check(&host::root().join(self.file), &(self.list)()?).context(self.file)
    }
}

fn check(snapshot: &Path, now: &Lines) -> Result<()> {
    let recorded = read(snapshot)?;
    ensure_nothing_breaks(&recorded, now)?;
    let added = marked('+', now.difference(&recorded));
    ensure!(added.is_empty(), "this is new. To promise it, run `cargo xtask api`:{added}");
    Ok(())
}

fn record(snapshot: &Path, now: &Lines, allow_breaking: bool) -> Result<()> {
    let mut lines = read(snapshot)?;
    if !allow_breaking {
        ensure_nothing_breaks(&lines, now)?;
    }
    lines.retain(|line| line.ends_with(CAN_GROW));
    Ok(fs::write(snapshot, String::from_iter(lines.union(now).flat_map(|line| [line, "\n"])))?)
}

fn read(snapshot: &Path) -> io::Result<Lines> {
    Ok(fs::read_to_string(snapshot)?.lines().map(String::from).collect())
}

fn ensure_nothing_breaks(recorded: &Lines, now: &Lines) -> Result<()> {
    let gone = marked('-', recorded.difference(now).filter(|line| !line.ends_with(CAN_GROW)));
    ensure!(
        gone.is_empty(),
        "removing or changing this breaks released programs. Undo it, or if it was never \
         released, run `cargo xtask api --allow-breaking`:{gone}{}",
        marked('+', now.difference(recorded))
    );
    Ok(())
}

fn marked<'a>(mark: char, lines: impl Iterator<Item = &'a String>) -> String {
    lines.map(|line| format!("\n{mark} {line}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BREAKS: &str = "breaks released programs";
    const IS_NEW: &str = "this is new";

    /// Asserts what the check says of `source` after each replacement, and that recording mends it.
    fn assert_verdicts(list: fn(&str) -> Lines, source: &str, edits: &[(&str, &str, &str)]) {
        let (snapshot, first) = (tempfile::NamedTempFile::new().unwrap(), list(source));
        for &(old, new, verdict) in edits {
            assert!(source.contains(old), "{old}");
            record(snapshot.path(), &first, true).unwrap();
            let now = list(&source.replace(old, new));
            let said = check(snapshot.path(), &now).err().map(|error| error.to_string());
            assert_eq!(said.is_none(), verdict.is_empty(), "{new}: {said:?}");
            assert!(said.as_ref().is_none_or(|said| said.contains(verdict)), "{new}: {said:?}");
            assert_eq!(record(snapshot.path(), &now, false).is_ok(), verdict != BREAKS, "{new}");
            assert_eq!(check(snapshot.path(), &now).is_ok(), verdict != BREAKS, "{new}");
            assert!(read(snapshot.path()).unwrap().is_superset(&first), "{new}");
        }
    }

    #[test]
    fn changes_to_a_rust_crate_are_judged() {
        let list = |source: &str| {
            let folder = tempfile::tempdir().unwrap();
            let manifest = "[package]\nname = 'demo'\nedition = '2024'\n[lib]\npath = 'lib.rs'";
            fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
            fs::write(folder.path().join("lib.rs"), source).unwrap();
            rust::list(folder.path(), "demo", &folder.path().join("target")).unwrap()
        };
        let source = "
            mod inner { #[derive(Clone)] pub struct Pool(u8); }
            pub use inner::Pool;
            pub fn get(len: usize) -> Option<Pool> { None }
            pub trait Device { fn name(&self) {} }";
        let edits = [
            ("len: usize", "len: u32", BREAKS),
            ("#[derive(Clone)]", "", BREAKS),
            ("Pool(u8)", "Pool(*const u8)", BREAKS),
            ("(&self) {}", "(&self);", BREAKS),
            ("pub trait", "pub fn put() {} pub trait", IS_NEW),
            ("inner", "moved", ""),
            ("len", "size", ""),
        ];
        assert_verdicts(list, source, &edits);
    }

    #[test]
    fn changes_to_a_c_header_are_judged() {
        if host::find_program("c++").is_none() {
            return eprintln!("SKIPPED the snapshot of a C header: c++ is not installed");
        }
        let source = "
            #include <stddef.h>
            enum { PINHOLD_OK, PINHOLD_BUSY /* Not PINHOLD_IDLE. */ };
            typedef struct pinhold_hold { int a, b; long opaque[3]; } pinhold_hold;
            typedef struct pinhold_options {
                size_t struct_size;
                int (*visit)(void *context, int key);
            } pinhold_options;
            int pinhold_get(size_t len, pinhold_hold *hold);";
        let edits = [
            ("size_t len", "int len", BREAKS),
            ("PINHOLD_OK,", "PINHOLD_OK, PINHOLD_FULL,", BREAKS),
            ("a, b", "b, a", BREAKS),
            ("[3];", "[3]; int more;", BREAKS),
            ("int key);", "long key);", BREAKS),
            ("int key);", "int key); int more;", IS_NEW),
            ("len", "size", ""),
        ];
        assert_verdicts(|source| c::header(source).unwrap(), source, &edits);
    }
}
