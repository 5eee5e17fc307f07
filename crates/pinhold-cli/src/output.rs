//! Printing that never panics: data on the standard output, remarks on the standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};

/// Prints data, and a line break.
pub(crate) fn print(data: impl Display) -> Result<()> {
    delivered(writeln!(io::stdout(), "{data}"))
}

/// Prints the data of `--json`.
pub(crate) fn print_json(data: &serde_json::Value) -> Result<()> {
    print(format_args!("{data:#}"))
}

/// Flushes what was `written`. A reader that has left, as `head` does, is no failure.
pub(crate) fn delivered(written: io::Result<()>) -> Result<()> {
    match written.and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

/// Tells the person at the terminal something that is not data.
pub(crate) fn tell(remark: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{remark}");
}

/// `count` and the noun, which is in the plural unless `count` is 1.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
