//! Mutation testing of the core's fences and memory orderings against the loom models.

mod models;
mod sites;

use std::collections::BTreeSet;
use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::{host, source};
use models::Model;
use sites::Mutant;

/// The files that list the mutants that no model kills, each after its reason.
const SURVIVORS: &str = "xtask/survivors";
/// A sample has every fence, and one in this many of the orderings.
const SAMPLE: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Only the mutants whose names have this, such as `pool/gate.rs`
    #[arg(default_value = "")]
    filter: String,
    /// Only the models whose names have this
    #[arg(long, default_value = "", value_name = "TEXT")]
    models: String,
    /// Run the models only on the fences and a fifth of the orderings, and not on listed survivors
    #[arg(long)]
    sample: bool,
}

enum Fate<'a> {
    KilledBy(&'a str),
    /// Models run its place, and all of them pass.
    Survived,
    /// No model runs its place.
    Unreached,
    NotInSample,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mutants =
        sites::mutants(&source::modules(&host::root().join(models::SOURCE).join("lib.rs"))?);
    let chosen =
        Vec::from_iter(mutants.iter().enumerate().filter(|(_, it)| it.name.contains(&args.filter)));
    ensure!(!chosen.is_empty(), "no mutant has {:?} in its name", args.filter);
    let mut listed = listed_survivors()?;
    listed.retain(|name| name.contains(&args.filter));
    let models = models::build(&mutants, &args.models)?;
    let judge = |&(number, mutant): &(usize, &Mutant)| {
        let in_sample = !listed.contains(&mutant.name) && (mutant.is_fence || number % SAMPLE == 0);
        fate(number, &models, in_sample || !args.sample).context(mutant.name.clone())
    };
    let fates = chosen.par_iter().with_max_len(1).map(judge).collect::<Result<Vec<_>>>()?;

    let (mut counts, mut faults) = ([0; 4], Vec::new());
    for ((_, Mutant { name, line, .. }), fate) in chosen.iter().zip(fates) {
        let is_listed = listed.remove(name);
        let (kind, verdict) = match fate {
            Fate::KilledBy(model) => (0, format!("killed by {model}")),
            Fate::Survived => (1, "survived".into()),
            Fate::Unreached => (2, "survived, since no model runs it".into()),
            Fate::NotInSample => (3, String::new()),
        };
        counts[kind] += 1;
        let report = format!("{name} (line {line}): {verdict}");
        match fate {
            Fate::NotInSample => {}
            Fate::KilledBy(_) if is_listed => faults.push(format!("{report}, but is listed")),
            Fate::Survived | Fate::Unreached if !is_listed => faults.push(report),
            _ => println!("{report}"),
        }
    }
    faults.extend(listed.iter().map(|name| format!("{name}: listed, but there is no such mutant")));
    let [killed, survived, unreached, left_out] = counts;
    println!(
        "\n{} mutants and {} models: {killed} killed, {survived} survived the models that run \
         them, {unreached} are in code that no model runs, {left_out} were left out of the sample",
        chosen.len(),
        models.len()
    );
    if faults.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    println!("\nGive each survivor a model, relax it, or list it with its reason in {SURVIVORS}:");
    faults.iter().for_each(|fault| println!("  {fault}"));
    Ok(ExitCode::FAILURE)
}

fn fate(mutant: usize, models: &[Model], may_run: bool) -> Result<Fate<'_>> {
    let mut fate = Fate::Unreached;
    for model in models.iter().filter(|model| model.reaches.contains(&mutant)) {
        if !may_run {
            return Ok(Fate::NotInSample);
        }
        if model.kills(mutant)? {
            return Ok(Fate::KilledBy(&model.name));
        }
        fate = Fate::Survived;
    }
    Ok(fate)
}

fn listed_survivors() -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(host::root().join(SURVIVORS)).context(SURVIVORS)? {
        let file = entry?.path();
        let listed = names_in(&fs::read_to_string(&file)?);
        names.extend(listed.with_context(|| file.display().to_string())?);
    }
    Ok(names)
}

/// Each paragraph is a reason, in lines that start with `#`, and then the names that it is for.
fn names_in(text: &str) -> Result<Vec<String>> {
    let (mut names, mut has_reason) = (Vec::new(), false);
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if line.is_empty() || line.starts_with('#') {
            has_reason = !line.is_empty();
        } else {
            ensure!(has_reason, "{line:?} has no reason. Put one above it, after a `#`.");
            names.push(Vec::from_iter(line.split_whitespace()).join(" "));
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::names_in;

    #[test]
    fn a_survivor_needs_a_reason() {
        let listed = names_in("\u{feff}# Why.\r\na.rs  f no fence \r\nb.rs g no fence #2\r\n");
        assert_eq!(listed.unwrap(), ["a.rs f no fence", "b.rs g no fence #2"]);
        assert!(names_in("# Why.\na.rs f no fence\n\nb.rs g no fence\n").is_err());
    }
}
