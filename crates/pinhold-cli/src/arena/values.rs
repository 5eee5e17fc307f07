//! `put`, `get`, `keys` and `del`.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use pinhold::{Arena, ByteSize};

use crate::{output, streams};

/// A file of at least this length is read straight into its block.
const LARGE: u64 = 1 << 20;

/// A key as one line of text that no other key has.
pub(super) fn escaped(key: &[u8]) -> String {
    let mut text = String::new();
    for chunk in key.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            write!(text, "\\x{byte:02x}").expect("a string takes everything");
        }
    }
    text
}

fn missing(arena: &Arena, key: &OsStr) -> anyhow::Error {
    let (name, key) = (arena.name().unwrap_or_default(), escaped(key.as_bytes()));
    anyhow!("the arena {name:?} has no key \"{key}\". `pinhold arena keys` lists them.")
}

pub(super) fn put(arena: &Arena, key: &OsStr, path: Option<&Path>) -> Result<()> {
    // A bad key fails here, before any input is used up.
    arena.contains(key.as_bytes())?;
    let (file, what) = match path.filter(|&path| path != "-") {
        Some(path) => (File::open(path), format!("{path:?}")),
        None => (streams::input(), "the input".into()),
    };
    let unreadable = || format!("cannot read {what}");
    let mut file = file.with_context(unreadable)?;
    let len = file.metadata().ok().filter(|metadata| metadata.is_file()).map_or(0, |it| it.len());
    let left = len.saturating_sub(file.stream_position().unwrap_or(len));
    if left >= LARGE {
        let mut block = arena.alloc(left as usize)?;
        file.read_exact(&mut block).with_context(unreadable)?;
        let has_grown = file.read(&mut [0]).with_context(unreadable)? > 0;
        ensure!(!has_grown, "cannot read {what}: it is growing. Wait until it is complete.");
        return Ok(arena.publish(key.as_bytes(), block)?);
    }
    let mut value = Vec::new();
    file.take(arena.capacity() as u64 + 1).read_to_end(&mut value).with_context(unreadable)?;
    ensure!(
        value.len() <= arena.capacity(),
        "cannot store {what}: it is longer than the arena's {}. Create a larger arena.",
        ByteSize::new(arena.capacity())
    );
    Ok(arena.put(key.as_bytes(), value)?)
}

pub(super) fn get(arena: &Arena, key: &OsStr) -> Result<()> {
    let value = arena.get(key.as_bytes())?.ok_or_else(|| missing(arena, key))?;
    output::delivered(io::stdout().write_all(&value))
}

pub(super) fn keys(arena: &Arena, null: bool) -> Result<()> {
    let mut keys = arena.keys().collect::<Result<Vec<_>, _>>()?;
    keys.sort_unstable();
    let mut out = BufWriter::new(io::stdout());
    let written = keys.iter().try_for_each(|key| match null {
        true => out.write_all(key).and_then(|()| out.write_all(&[0])),
        false => writeln!(out, "{}", escaped(key)),
    });
    output::delivered(written.and_then(|()| out.flush()))
}

pub(super) fn delete(arena: &Arena, key: &OsStr) -> Result<()> {
    if arena.remove_key(key.as_bytes())? { Ok(()) } else { Err(missing(arena, key)) }
}
