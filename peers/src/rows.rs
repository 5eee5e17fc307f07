//! Choosing rows, and giving each a process of its own.

use std::env;
use std::process::{self, Command};

use anyhow::Result;
use serde_json::json;

use crate::Figure;

/// Names the one row that a process was started for.
const ONLY_ROW: &str = "PEERS_ROW";

/// The rows of one family. Each is printed as a line of JSON, which `cargo xtask peers` reads.
///
/// The program starts itself again for each row. So no row inherits another's heap, threads or
/// memory hooks, two versions of one library never meet, and a crash costs one row.
pub struct Rows {
    family: &'static str,
    filters: Vec<String>,
    only: Option<String>,
}

impl Rows {
    /// The rows whose names contain one of the program's arguments, or all if there is none.
    pub fn new(family: &'static str) -> Self {
        Self { family, filters: env::args().skip(1).collect(), only: env::var(ONLY_ROW).ok() }
    }

    /// Measures the row `FAMILY/name`, if it was asked for.
    pub fn add(&self, name: &str, measure: impl FnOnce() -> Result<Figure>) {
        let name = format!("{}/{name}", self.family);
        match &self.only {
            Some(only) if *only == name => {
                print(&name, measure());
                process::exit(0);
            }
            None if self.filters.is_empty() || self.filters.iter().any(|f| name.contains(f)) => {
                if let Err(error) = start_again(&name) {
                    print(&name, Err(error));
                }
            }
            _ => {}
        }
    }
}

fn start_again(name: &str) -> Result<()> {
    let mut row = Command::new(env::current_exe()?);
    // A peer that is loaded late needs room for thread-locals that are as quick as a program's.
    row.env("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=65536");
    let status = row.env(ONLY_ROW, name).status()?;
    anyhow::ensure!(status.success(), "its process failed ({status})");
    Ok(())
}

fn print(name: &str, figure: Result<Figure>) {
    let mut row = figure.map_or_else(|error| json!({ "error": format!("{error:#}") }), |f| f.0);
    row["name"] = name.into();
    println!("{row}");
}
