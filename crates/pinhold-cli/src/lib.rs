//! The `pinhold` command.
//!
//! **This crate promises no Rust API.** It has a library only so that the Python package can carry
//! the command. The library for programs is the crate `pinhold`.

mod arena;
mod bench;
mod census;
mod doctor;
mod limits;
mod monitor;
mod output;
mod streams;

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue};
use clap::{Parser, Subcommand};

#[doc(hidden)]
pub use census::census;
pub use streams::hold_closed_streams;

/// Memory for zero-copy I/O on Linux
#[derive(Parser)]
#[command(name = "pinhold", bin_name = "pinhold", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show what this machine offers and what it lacks, with the fix for each
    Doctor(doctor::Options),
    /// Move a file's bytes through registered memory, check them, and time each strategy
    Bench(bench::Options),
    /// Create, inspect and remove shared-memory arenas, and the values in them
    Arena(arena::Options),
    /// Show this machine's arenas, and your processes' pools and caches, as they run
    Top(monitor::TopOptions),
    /// Print what `top` shows, in Prometheus's text format
    Metrics(monitor::Scope),
}

/// Runs the command line `arguments`, of which the first is the program's name.
///
/// It writes to the process's standard output and error, and returns the exit code: 0 for success,
/// 1 for a failure and 2 for a mistake in the arguments. It never exits the process.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    hold_closed_streams();
    let parsed = Cli::try_parse_from(arguments.into_iter().map(Into::into)).and_then(|cli| {
        if let Command::Bench(options) = &cli.command {
            options.check()?;
        }
        Ok(cli)
    });
    let outcome = match parsed {
        Ok(cli) => match cli.command {
            Command::Doctor(options) => doctor::run(&options),
            Command::Bench(options) => bench::run(&options),
            Command::Arena(options) => arena::run(&options),
            Command::Top(options) => monitor::top(&options),
            Command::Metrics(scope) => monitor::metrics(&scope),
        },
        Err(mistake) if mistake.use_stderr() => {
            // With the standard error gone, the exit code is all that can be said.
            let _ = with_printable_arguments(mistake).print();
            return 2;
        }
        Err(help) => output::delivered(help.print()),
    };
    outcome.inspect_err(|error| output::tell(format_args!("error: {error:#}"))).map_or(1, |()| 0)
}

/// Escapes the control characters in the arguments that a mistake repeats.
fn with_printable_arguments(mut mistake: clap::Error) -> clap::Error {
    let raw = mistake.context().filter_map(|(kind, value)| match value {
        ContextValue::String(text) => {
            Some((kind, output::printable(text))).filter(|it| it.1 != *text)
        }
        _ => None,
    });
    for (kind, text) in Vec::from_iter(raw) {
        mistake.insert(kind, ContextValue::String(text));
        // A tip may repeat the argument too, among codes for its own colours.
        mistake.insert(ContextKind::Suggested, ContextValue::StyledStrs(Vec::new()));
    }
    mistake
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// Every word that a script may have written: names, aliases, values and defaults.
    fn describe(command: &clap::Command, above: &str, lines: &mut String) {
        let names =
            Vec::from_iter([command.get_name()].into_iter().chain(command.get_all_aliases()));
        let path = format!("{above}{}", names.join("|"));
        *lines += &format!("{path}\n");
        for argument in command.get_arguments() {
            let longs = argument
                .get_long()
                .into_iter()
                .chain(argument.get_all_aliases().into_iter().flatten());
            let mut words = Vec::from_iter(longs.map(|long| format!("--{long}")));
            words.extend(argument.get_short().map(|short| format!("-{short}")));
            if argument.get_action().takes_values() {
                let values = argument.get_possible_values();
                let values = Vec::from_iter(values.iter().flat_map(|it| it.get_name_and_aliases()));
                words.push(if values.is_empty() { "VALUE".into() } else { values.join("|") });
                words.extend(
                    argument.get_default_values().iter().map(|it| format!("={}", it.display())),
                );
            }
            words.extend(argument.is_required_set().then(|| "required".into()));
            *lines += &format!("    {}: {}\n", argument.get_id(), words.join(" "));
        }
        for below in command.get_subcommands() {
            describe(below, &format!("{path} "), lines);
        }
    }

    #[test]
    fn the_arguments_are_those_that_were_promised() {
        let mut lines = String::new();
        describe(&Cli::command(), "", &mut lines);
        assert!(lines == include_str!("arguments.txt"), "arguments.txt may only gain:\n{lines}");
    }
}
