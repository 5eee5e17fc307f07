//! `pinhold top` and `pinhold metrics`. Both show one snapshot, which is the JSON of `top --json`.

mod contents;
mod layout;
mod prometheus;
mod screen;
mod snapshot;
mod tables;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use self::screen::{Event, Screen};
use self::snapshot::Sampler;
use self::tables::History;
use crate::{output, streams};

const WHAT_IS_SHOWN: &str = "Arenas are those in /dev/shm, or in the folder that PINHOLD_DIR \
    names. Pools and caches are those of your own processes that run with PINHOLD_METRICS=1, or \
    that ask for it in their code.";

#[derive(Args)]
#[command(after_help = WHAT_IS_SHOWN)]
pub(crate) struct Scope {
    /// Show arenas that belong to this user, as well as your own
    #[arg(long, value_name = "UID")]
    owner: Option<u32>,
}

#[derive(Args)]
pub(crate) struct TopOptions {
    /// Print the totals once, and exit
    #[arg(long)]
    once: bool,

    /// Print them once as JSON
    #[arg(long)]
    json: bool,

    /// The time between updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,

    #[command(flatten)]
    scope: Scope,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give 0.1 to 86400 seconds, such as 2 or 0.5")
}

fn warn(snapshot: &serde_json::Value) {
    snapshot::warnings(snapshot).iter().for_each(|it| output::tell(format_args!("warning: {it}")));
}

pub(crate) fn metrics(scope: &Scope) -> Result<()> {
    let snapshot = Sampler::new(scope.owner).sample()?;
    warn(&snapshot);
    output::delivered(io::stdout().write_all(prometheus::text(&snapshot).as_bytes()))
}

pub(crate) fn top(options: &TopOptions) -> Result<()> {
    let mut sampler = Sampler::new(options.scope.owner);
    if options.json {
        return output::print_json(&sampler.sample()?);
    }
    if !options.once {
        return live(&mut sampler, options.interval);
    }
    let snapshot = sampler.sample()?;
    warn(&snapshot);
    let tables = tables::of(&snapshot, None);
    if tables.is_empty() {
        output::tell(tables::NOTHING);
        return Ok(());
    }
    output::print(layout::lines(&tables, screen::size().0, usize::MAX).join("\n"))
}

/// The first frame has totals, and later ones have rates, as with `vmstat`.
fn live(sampler: &mut Sampler, interval: Duration) -> Result<()> {
    output::delivered(streams::require_output())?;
    let (screen, mut history) = (Screen::open(), History::default());
    let mut is_first = true;
    loop {
        let (due, snapshot) = (Instant::now() + interval, sampler.sample()?);
        history.add(&snapshot);
        let tables = tables::of(&snapshot, (!is_first).then_some(&history));
        let mut notes = snapshot::warnings(&snapshot);
        notes.extend(tables.is_empty().then(|| tables::NOTHING.into()));
        let counts = if is_first { "totals" } else { "rates" };
        let title = format!("pinhold top: {counts}, every {interval:?}{}", screen.hint());
        is_first = false;
        loop {
            if let Err(error) = screen.show(|size| layout::frame(&title, &tables, &notes, size)) {
                return output::delivered(Err(error));
            }
            match screen.wait_until(due) {
                Event::Due => break,
                Event::Redraw => {}
                Event::Quit => return Ok(()),
            }
        }
    }
}
