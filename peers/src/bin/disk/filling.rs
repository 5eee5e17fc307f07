//! Filling a disk, until all is durable.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use peers::{Figure, median};

use crate::store::{Dataset, MIB, timed};

const TURNS: usize = 3;

/// Writes the values one after another, a MiB at a time, and syncs.
pub fn write_plainly(dataset: &Dataset, path: &Path) -> Result<()> {
    let mut file = BufWriter::with_capacity(MIB, File::create(path)?);
    (0..dataset.count).try_for_each(|_| file.write_all(&dataset.value))?;
    Ok(file.into_inner()?.sync_all()?)
}

pub fn against_plain_writes(dataset: &Dataset) -> Result<Figure> {
    let side = |name: &str, write: &dyn Fn(&Path) -> Result<f64>| {
        let folder = dataset.folder(name)?;
        let seconds = dataset.confined(|| write(&folder))?;
        fs::remove_dir_all(folder)?;
        // SAFETY: the call takes nothing. It waits for the removal, which the next side would feel.
        unsafe { libc::sync() };
        anyhow::Ok(seconds)
    };
    let ours = |_: &Path| {
        let arena = dataset.open()?;
        let (seconds, outcome) = timed(|| dataset.fill(&arena));
        outcome.map(|()| seconds)
    };
    let theirs = |folder: &Path| {
        let (seconds, outcome) = timed(|| write_plainly(dataset, &folder.join("file")));
        outcome.map(|()| seconds)
    };
    let turn = |_| Ok((side("pinhold", &ours)?, side("plain", &theirs)?));
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..TURNS).map(turn).collect::<Result<_>>()?;
    Ok(Figure::speedup(median(ours), "one file, written and synced", median(theirs), "s"))
}
