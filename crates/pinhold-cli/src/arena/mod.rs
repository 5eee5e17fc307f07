//! `pinhold arena`: arenas, and the values in them.

pub(crate) mod datasets;
pub(crate) mod disk;
pub(crate) mod stat;
mod values;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use pinhold::arena::{ArenaBuilder, WhenFull};
use pinhold::{Arena, ByteSize};

use crate::output;

#[derive(Args)]
#[command(after_help = "Arenas live in /dev/shm, or in the folder that PINHOLD_DIR names.")]
pub(crate) struct Options {
    #[command(subcommand)]
    command: Command,

    /// Accept arenas that belong to this user, as well as your own
    #[arg(long, global = true, value_name = "UID")]
    owner: Option<u32>,
}

#[derive(Subcommand)]
enum Command {
    /// Create an arena, and reserve its memory
    Create(Create),
    /// List the arenas
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what an arena holds, by node and by client
    Stat {
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check an arena and its disk, and exit with 0 only if every invariant holds
    Check { name: String },
    /// Make all earlier puts and removals outlast a power cut
    Flush { name: String },
    /// Give back the disk space of replaced and removed values
    Compact { name: String },
    /// Remove an arena; processes that have it open keep it until they end, and its disk's folder stays
    #[command(alias = "remove")]
    Rm { name: String },
    /// Store a file under a key
    Put {
        name: String,
        key: OsString,
        /// The file to read; the standard input if there is none, or it is `-`
        file: Option<PathBuf>,
    },
    /// Write the value of a key to the standard output
    Get { name: String, key: OsString },
    /// List the keys in order, with backslashes and what cannot be printed escaped
    Keys {
        name: String,
        /// Print them as they are, each followed by a zero byte
        #[arg(short = '0', long)]
        null: bool,
    },
    /// Remove a key
    Del { name: String, key: OsString },
    /// List the named datasets that Python's CachedDataset has stored
    Datasets {
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove the samples of a named dataset
    DropDataset { name: String, dataset: OsString },
}

#[derive(Args)]
struct Create {
    name: String,

    /// Its whole size, such as 512M or 8GiB
    #[arg(long)]
    size: ByteSize,

    /// Keep every value in this folder too, and start with those that it has
    #[arg(long, value_name = "FOLDER", requires = "disk_size")]
    disk: Option<PathBuf>,

    /// The most that the folder's files may take, such as 500GiB
    #[arg(long, value_name = "SIZE", requires = "disk")]
    disk_size: Option<ByteSize>,

    /// What to do when it has no room, or when its disk has none
    #[arg(long, value_enum, default_value_t = Policy::Refuse)]
    when_full: Policy,

    /// The permissions of its file, in octal
    #[arg(long, default_value = "600", value_parser = octal)]
    mode: u32,

    /// The NUMA nodes to put it on, such as 0,1 or 0-3 [default: all]
    #[arg(long, value_delimiter = ',', value_parser = nodes)]
    nodes: Vec<RangeInclusive<u32>>,

    /// How many sub-pools each node has [default: by the size and the CPUs]
    #[arg(long, value_name = "COUNT")]
    sub_pools_per_node: Option<usize>,

    /// Spread its pages over the nodes
    #[arg(long)]
    interleave: bool,

    /// Use huge pages
    #[arg(long)]
    huge_pages: bool,

    /// How many clients it takes at once [default: 4096 from 64 MiB up]
    #[arg(long, value_name = "COUNT")]
    max_clients: Option<usize>,

    /// How many views its clients may have at once [default: by the size]
    #[arg(long, value_name = "COUNT")]
    max_views: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Policy {
    /// Refuse new values and blocks
    Refuse,
    /// Evict the values that were used least recently
    Evict,
}

fn octal(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text.trim().trim_start_matches("0o"), 8)
        .map_err(|_| "give it like 600 or 660")
}

/// One item of a list in the kernel's format: a node, or a range of them.
fn nodes(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    /// Linux has no more nodes than this.
    const MOST: u32 = 1024;
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse::<u32>(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last && last - first < MOST => Ok(first..=last),
        _ => Err("give nodes or rising ranges of them, such as 0,1 or 0-3"),
    }
}

impl Options {
    fn builder(&self, name: &str) -> ArenaBuilder {
        self.owner.into_iter().fold(Arena::builder(name), ArenaBuilder::owner)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let open = |name: &str| options.builder(name).open();
    match &options.command {
        Command::Create(settings) => create(options.builder(&settings.name), settings),
        Command::Ls { json } => stat::list(open, *json),
        Command::Stat { name, json } => stat::show(&open(name)?, *json),
        Command::Check { name } => {
            open(name)?.check().with_context(|| format!("the arena {name:?} fails its check"))?;
            output::confirm(format_args!("{name}: every invariant holds"))
        }
        Command::Flush { name } => Ok(with_disk(open(name)?)?.flush()?),
        Command::Compact { name } => Ok(with_disk(open(name)?)?.compact()?),
        Command::Rm { name } => Ok(options.builder(name).remove()?),
        Command::Put { name, key, file } => values::put(&open(name)?, key, file.as_deref()),
        Command::Get { name, key } => values::get(&open(name)?, key),
        Command::Keys { name, null } => values::keys(&open(name)?, *null),
        Command::Del { name, key } => values::delete(&open(name)?, key),
        Command::Datasets { name, json } => datasets::list(&open(name)?, *json),
        Command::DropDataset { name, dataset } => datasets::remove(&open(name)?, dataset),
    }
}

fn with_disk(arena: Arena) -> Result<Arena> {
    let name = arena.name().unwrap_or_default();
    ensure!(
        arena.disk_folder().is_some(),
        "the arena {name:?} has no disk. Create it with --disk."
    );
    Ok(arena)
}

fn create(builder: ArenaBuilder, settings: &Create) -> Result<()> {
    let mut builder = builder
        .size(settings.size.bytes())
        .mode(settings.mode)
        .interleave(settings.interleave)
        .huge_pages(settings.huge_pages)
        .when_full(match settings.when_full {
            Policy::Refuse => WhenFull::Refuse,
            Policy::Evict => WhenFull::Evict,
        });
    if let Some((folder, size)) = settings.disk.as_ref().zip(settings.disk_size) {
        builder = builder.disk(folder, size.bytes());
    }
    if !settings.nodes.is_empty() {
        builder = builder.nodes(settings.nodes.iter().cloned().flatten());
    }
    builder =
        settings.sub_pools_per_node.into_iter().fold(builder, ArenaBuilder::sub_pools_per_node);
    builder = settings.max_clients.into_iter().fold(builder, ArenaBuilder::max_clients);
    builder = settings.max_views.into_iter().fold(builder, ArenaBuilder::max_views);

    // A program that carries this command may have a logger already, which then gets the remarks.
    if log::set_logger(&Remarks).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    // The bar is drawn only on a terminal, and is wiped when it is dropped.
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% of {total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let show = move |done: usize, all: usize| {
        bar.set_length(all as u64);
        // The library's remarks follow the last report.
        if done < all { bar.set_position(done as u64) } else { bar.finish_and_clear() }
    };
    let arena = builder.progress(show).create()?;
    let (size, capacity) = (ByteSize::new(arena.size()), ByteSize::new(arena.capacity()));
    let disk = arena.disk_stats().map_or(String::new(), |disk| {
        format!(
            ", and a disk of {} that has {}",
            ByteSize::new(disk.size()),
            output::counted(disk.keys(), "key")
        )
    });
    let name = &settings.name;
    output::confirm(format_args!("Created {name}: {size}, with {capacity} for blocks{disk}"))
}

/// Shows what the library has to say about a new arena.
struct Remarks;

impl log::Log for Remarks {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let label = if record.level() <= log::Level::Warn { "warning" } else { "note" };
        output::tell(format_args!("{label}: {}", record.args()));
    }

    fn flush(&self) {}
}
