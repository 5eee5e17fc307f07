//! Builds and runs the benchmark in `peers/`, and prints its rows.

mod c;
mod cache;
mod cgroup;
mod chart;
mod python;
mod table;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cargo::{self, Build};

/// A family's name, which starts the names of its rows, and what measures them.
type Family = (&'static str, fn(&mut Bench) -> Result<()>);

const FAMILIES: &[Family] = &[
    ("pool", |bench| bench.rows(&mut program("pool")?)),
    ("cache", cache::measure),
    ("registrars", |bench| bench.rows(&mut program("registrars")?)),
    ("arena", |bench| bench.rows(&mut program("arena")?)),
    ("disk", |bench| cgroup::with_own_memory(&mut program("disk")?, |it| bench.rows(it))),
    ("c", c::measure),
    ("python", python::measure),
];

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Measure only the headline rows, and draw them into this SVG file
    #[arg(long, value_name = "FILE", conflicts_with = "filters")]
    chart: Option<PathBuf>,
    /// Measure only the rows whose names contain one of these. One that starts with a family's
    /// name, such as `pool` or `pool/mimalloc`, builds no other family
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
}

/// Fails if a row could not be measured. A missed target is a result, not a failure.
pub fn main(args: &Args) -> Result<ExitCode> {
    let mut bench = Bench { json: args.json, filters: Vec::new(), rows: Vec::new() };
    let filters = if args.chart.is_some() { chart::rows() } else { args.filters.clone() };
    for (family, measure) in FAMILIES {
        bench.filters = filters.iter().filter(|f| concerns(f, family)).cloned().collect();
        if filters.is_empty() || !bench.filters.is_empty() {
            measure(&mut bench).unwrap_or_else(|error| {
                bench.add(json!({ "name": family, "error": format!("{error:#}") }));
            });
        }
    }
    ensure!(!bench.rows.is_empty(), "no row's name contains any of {:?}", args.filters);
    if args.json {
        println!("{:#}", json!({ "rows": bench.rows }));
    } else {
        println!("\n{}", table::totals(&bench.rows));
    }
    if let Some(path) = &args.chart {
        let written = std::fs::write(path, chart::draw(&bench.rows)?);
        written.with_context(|| format!("cannot write the chart to {path:?}"))?;
    }
    let failed = bench.rows.iter().any(|row| row.get("error").is_some());
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Whether `filter` is for `family`: it is, unless it starts with another family's name.
fn concerns(filter: &str, family: &str) -> bool {
    let first = filter.split('/').next().unwrap_or_default();
    first == family || FAMILIES.iter().all(|(name, _)| *name != first)
}

/// Builds the program `name` of `peers/` with the feature `name`, and returns its command.
fn program(name: &str) -> Result<Command> {
    let mut cargo = cargo::in_peers(["build", "--release", "--bin", name, "--features", name])?;
    Ok(Command::new(Build::by(&mut cargo)?.program(name)?))
}

/// Collects the rows.
struct Bench {
    json: bool,
    /// The filters for the family that is being measured.
    filters: Vec<String>,
    rows: Vec<Value>,
}

impl Bench {
    /// Runs a program that takes filters as its arguments and prints a line of JSON for each row.
    fn rows(&mut self, program: &mut Command) -> Result<()> {
        let mut child = program.args(&self.filters).stdout(Stdio::piped()).spawn()?;
        for line in BufReader::new(child.stdout.take().expect("piped")).lines() {
            let line = line?;
            match serde_json::from_str(&line) {
                Ok(row @ Value::Object(_)) => self.add(row),
                // Some peers write their logs to standard output.
                _ => eprintln!("{line}"),
            }
        }
        let status = child.wait()?;
        ensure!(status.success(), "{:?} failed ({status})", program.get_program());
        Ok(())
    }

    fn add(&mut self, mut row: Value) {
        if let Some(met) = meets_target(&row) {
            row["met"] = met.into();
        }
        if !self.json {
            if self.rows.is_empty() {
                println!("{}", table::heading());
            }
            println!("{}", table::line(&row));
        }
        self.rows.push(row);
    }
}

fn meets_target(row: &Value) -> Option<bool> {
    let result = row["result"].as_f64()?;
    let at_least = row["at_least"].as_f64().map(|target| result >= target);
    at_least.or(row["at_most"].as_f64().map(|target| result <= target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_program_of_the_benchmark_is_run() {
        let programs = std::fs::read_dir(crate::host::root().join("peers/src/bin")).unwrap();
        for name in programs.map(|program| program.unwrap().file_name()) {
            assert!(FAMILIES.iter().any(|&(family, _)| name == family), "{name:?} is no family");
        }
    }

    #[test]
    fn targets_are_judged_in_their_own_direction() {
        assert_eq!(meets_target(&json!({ "result": 3.0, "at_least": 3 })), Some(true));
        assert_eq!(meets_target(&json!({ "result": 2.9, "at_least": 3 })), Some(false));
        assert_eq!(meets_target(&json!({ "result": 1.1, "at_most": 1.15 })), Some(true));
        assert_eq!(meets_target(&json!({ "result": 1.2, "at_most": 1.15 })), Some(false));
        assert_eq!(meets_target(&json!({ "result": 1.2 })), None);
    }
}
