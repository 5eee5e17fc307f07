//! The arguments of `pinhold bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use clap::builder::PossibleValuesParser;
use pinhold::ByteSize;

use super::strategy;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The file, device or pipe to read, or `-` for the standard input; generated data if there is none
    pub(super) file: Option<PathBuf>,

    /// What to register memory with
    #[arg(long, value_enum, default_value_t = Choice::Auto, ignore_case = true)]
    registrar: Choice,

    /// The RDMA device for verbs [default: the first]
    #[arg(long, value_name = "NAME")]
    pub(super) device: Option<String>,

    /// Buffer sizes, such as 4K,1.5MiB [default: 1K to 4M, as far as they can be pinned]
    #[arg(long, alias = "size", value_delimiter = ',', value_parser = size)]
    pub(super) sizes: Vec<usize>,

    /// The strategies to compare [default: all]
    #[arg(long, alias = "strategy", value_delimiter = ',', value_parser = PossibleValuesParser::new(strategy::names()))]
    pub(super) strategies: Vec<String>,

    /// How many threads send at once
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) threads: u16,

    /// Start no more work after this long, even if the file has not ended
    #[arg(long, value_name = "SECONDS", default_value = "15", value_parser = seconds)]
    time_limit: Duration,

    /// Go on to the end of the file, however long that takes
    #[arg(long, requires = "file", conflicts_with = "time_limit")]
    whole_file: bool,

    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Choice {
    /// The first of the others that works here
    Auto,
    /// Fixed-buffer I/O on a ring
    #[value(name = "io_uring", aliases = ["io-uring", "uring"])]
    IoUring,
    /// Sends between two queue pairs of an RDMA device
    Verbs,
    /// Plain writes from locked memory
    Mlock,
}

impl Choice {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::IoUring => "io_uring",
            Self::Verbs => "verbs",
            Self::Mlock => "mlock",
        }
    }
}

impl Options {
    /// Finds the one conflict that depends on an argument's value.
    pub(crate) fn check(&self) -> Result<(), clap::Error> {
        if self.device.is_none() || matches!(self.registrar, Choice::Auto | Choice::Verbs) {
            return Ok(());
        }
        let other = self.registrar.name();
        let message = format!("--device is for verbs, not {other}. Leave one of them out.\n");
        Err(clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message))
    }

    /// The registrar that was asked for. To name a device is to ask for verbs.
    pub(super) fn registrar(&self) -> Choice {
        if self.device.is_some() { Choice::Verbs } else { self.registrar }
    }

    pub(super) fn deadline(&self, began: Instant) -> Option<Instant> {
        began.checked_add(self.time_limit).filter(|_| !self.whole_file)
    }
}

fn size(text: &str) -> Result<usize, String> {
    match text.parse::<ByteSize>().map_err(|error| error.to_string())?.bytes() {
        0 => Err("a buffer must hold at least one byte".into()),
        bytes => Ok(bytes),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches('s').trim_end().parse().ok();
    let time = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    time.filter(|time| !time.is_zero()).ok_or("give a number of seconds above 0, such as 5 or 0.5")
}
