//! The `pinhold` command.

use std::process::ExitCode;

/// Runs before Rust's runtime, which would put `/dev/null` in the place of a closed stream.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = pinhold_cli::hold_closed_streams;

fn main() -> ExitCode {
    pinhold_cli::run(std::env::args_os()).into()
}
