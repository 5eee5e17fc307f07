//! The results, for people and as JSON.

use std::fmt;

use anyhow::{Result, ensure};
use pinhold::ByteSize;
use serde_json::{Value, json};

use super::break_even;
use super::row::{Row, median};
use super::source::Source;
use crate::output::counted;

/// Beyond this scatter, noise can hide the cost of a copy.
const STEADY: f64 = 0.06;

pub(super) struct Report {
    registrar: String,
    threads: usize,
    /// The rows, sorted by size and then by strategy.
    rows: Vec<Row>,
    source: Source,
    pub(super) notes: Vec<String>,
}

impl Report {
    pub(super) fn new(
        registrar: &str,
        threads: usize,
        rows: Vec<Row>,
        source: Source,
        mut notes: Vec<String>,
    ) -> Self {
        let scatter = median(rows.iter().map(Row::scatter).collect());
        if scatter > STEADY {
            notes.push(format!(
                "Passes varied by {:.0}%, so small differences, and the size from which zero-copy \
                 wins, are rough. Run it again on an idle machine.",
                scatter * 100.0
            ));
        }
        if let Some(input) = source.input().filter(|input| !input.ended) {
            let streamed = ByteSize::new(input.streamed as usize);
            notes.push(format!(
                "The time limit came after the first {streamed} of the file. Give --whole-file to stream all of it."
            ));
        }
        Self { registrar: registrar.to_owned(), threads, rows, source, notes }
    }

    /// Fails if any byte arrived wrong.
    pub(super) fn verdict(&self) -> Result<()> {
        let wrong = self.rows.iter().filter(|row| row.wrong_bytes > 0).map(|row| {
            format!(
                "{} at {} ({} of {})",
                row.strategy,
                ByteSize::new(row.size),
                row.wrong_bytes,
                row.bytes
            )
        });
        let wrong: Vec<_> = wrong.collect();
        ensure!(wrong.is_empty(), "bytes arrived wrong with {}", wrong.join(", "));
        Ok(())
    }

    pub(super) fn to_json(&self) -> Value {
        let rows = self.rows.iter().map(|row| {
            json!({
                "strategy": row.strategy,
                "size": row.size,
                "bytes_per_second": row.bytes_per_second(),
                "verified": row.wrong_bytes == 0,
                "bytes": row.bytes,
            })
        });
        let file = self.source.input().map(|input| {
            json!({ "path": input.path.to_string_lossy(), "bytes": input.streamed, "whole": input.ended })
        });
        let break_even = break_even::find(&self.rows).into_iter();
        let zero_copy_from: Value = break_even.map(|found| (found.strategy, found.from)).collect();
        json!({
            "registrar": self.registrar,
            "threads": self.threads,
            "file": file,
            "rows": rows.collect::<Vec<_>>(),
            "zero_copy_from": zero_copy_from,
            "notes": self.notes,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source.input() {
            None => write!(f, "Generated data")?,
            Some(input) => {
                write!(f, "{} of {:?}", ByteSize::new(input.streamed as usize), input.path)?
            }
        }
        writeln!(f, " through {}, on {}\n", self.registrar, counted(self.threads, "thread"))?;

        write!(f, "{:>10}", "size")?;
        let lines = self.rows.chunk_by(|a, b| a.size == b.size);
        for row in lines.clone().next().unwrap_or_default() {
            write!(f, "{:>15}", row.strategy)?;
        }
        for line in lines {
            write!(f, "\n{:>10}", ByteSize::new(line[0].size))?;
            for row in line {
                match row.wrong_bytes {
                    0 => write!(f, "{:>9.1} MiB/s", row.bytes_per_second() as f64 / 1048576.0)?,
                    _ => write!(f, "{:>15}", "WRONG BYTES")?,
                }
            }
        }
        if self.verdict().is_ok() {
            let sent = ByteSize::new(self.rows.iter().map(|row| row.bytes).sum());
            write!(f, "\n\nVerified every byte of the {sent} sent.")?;
            break_even::find(&self.rows).iter().try_for_each(|found| write!(f, "\n{found}"))?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\n{note}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_median_and_says_when_passes_scatter() {
        for (rates, notes) in [([99.0, 100.0, 500.0], 0), ([80.0, 100.0, 130.0], 1)] {
            let row = Row { rates: rates.into(), ..Row::new("pool", 1) };
            let report = Report::new("mlock", 1, vec![row], Source::Generated(1), Vec::new());
            assert_eq!(report.to_json()["rows"][0]["bytes_per_second"], 100);
            assert_eq!(report.notes.len(), notes, "{:?}", report.notes);
        }
    }
}
