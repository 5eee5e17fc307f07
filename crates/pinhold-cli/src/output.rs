//! Printing that never panics: data on the standard output, remarks on the standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

use crate::streams;

/// Prints data, and a line break.
pub(crate) fn print(data: impl Display) -> Result<()> {
    delivered(writeln!(io::stdout(), "{data}"))
}

/// Prints that a command has succeeded. Its exit code says the same, so the output may be closed.
pub(crate) fn confirm(words: impl Display) -> Result<()> {
    streams::require_output().map_or(Ok(()), |()| print(words))
}

/// Prints the data of `--json`.
pub(crate) fn print_json(data: &serde_json::Value) -> Result<()> {
    // JSON must escape only the first 32 characters, so a line break here is outside the strings.
    let shown = |it: char| match is_obeyed(it) && it != '\n' {
        true => format!("\\u{:04x}", u32::from(it)),
        false => it.to_string(),
    };
    print(String::from_iter(format!("{data:#}").chars().map(shown)))
}

/// Flushes what was `written`. A reader that has left, as `head` does, is no failure.
pub(crate) fn delivered(written: io::Result<()>) -> Result<()> {
    match streams::require_output().and(written).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

/// Tells the person at the terminal something that is not data.
pub(crate) fn tell(remark: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{}", printable(&remark.to_string()));
}

/// Whether a terminal would obey the character.
fn is_obeyed(it: char) -> bool {
    // These break lines, or change the direction of writing.
    it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line of text, with the characters escaped that a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    let shown = |it: char| match is_obeyed(it) {
        true => it.escape_debug().to_string(),
        false => it.to_string(),
    };
    text.chars().map(shown).collect()
}

/// `count` and the noun, which is in the plural unless `count` is 1.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
