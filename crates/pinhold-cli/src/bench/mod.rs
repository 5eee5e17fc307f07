//! `pinhold bench`: streams a file through registered memory in each way of getting that memory.

mod break_even;
mod options;
mod own;
mod pass;
mod report;
mod rig;
mod row;
mod sizes;
mod source;
mod strategy;
mod sweep;
pub(crate) mod trial;

use std::time::Instant;

use anyhow::Result;

use crate::output;
use options::Choice;
pub(crate) use options::Options;
use source::Source;
use sweep::Sweep;

pub(crate) fn run(options: &Options) -> Result<()> {
    // A closed output fails here, and not after the work.
    output::delivered(Ok(()))?;
    let began = Instant::now();
    let source = Source::open(options.file.as_deref(), options.deadline(began))?;
    let mut notes = Vec::new();
    let choice = match options.registrar() {
        Choice::Auto => trial::best_registrar(&mut notes)?,
        named => named,
    };
    let (sizes, threads) = (sizes::choose(options, choice, &mut notes)?, options.threads.into());
    let sweep = Sweep { options, began, sizes: &sizes, source, notes };
    let report = match choice {
        Choice::Verbs => {
            let largest = sizes.last().expect("there is a size");
            sweep.run(rig::verbs(options.device.as_deref(), threads, *largest)?)
        }
        Choice::Mlock => sweep.run(rig::mlock(threads)?),
        Choice::IoUring | Choice::Auto => sweep.run(rig::io_uring(threads)?),
    }?;
    if options.json {
        report.notes.iter().for_each(|note| output::tell(format_args!("note: {note}")));
        output::print_json(&report.to_json())?;
    } else {
        output::print(&report)?;
    }
    report.verdict()
}
