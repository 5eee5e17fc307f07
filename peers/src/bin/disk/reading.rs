//! Random batches from a cold disk. Each side starts anew several times, in turn.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use peers::{Figure, median};

use crate::store::{Dataset, Key};
use crate::{fio, lmdb::Lmdb};

const BATCH: usize = 256;
const TURNS: usize = 5;
pub const SECONDS: f64 = 1.0;

/// Reads batches of a shuffled epoch for a while. Returns the microseconds, and the values read.
fn for_a_while(
    dataset: &Dataset,
    mut read: impl FnMut(&[Key]) -> Result<()>,
) -> Result<(f64, usize)> {
    let (keys, mut done) = (dataset.shuffled(), 0);
    let start = Instant::now();
    for batch in keys.chunks(BATCH).take_while(|_| start.elapsed().as_secs_f64() < SECONDS) {
        read(batch)?;
        done += batch.len();
    }
    Ok((start.elapsed().as_secs_f64() * 1e6, done))
}

/// Microseconds for each value. The arena is new and no key comes twice, so all are from the disk.
fn ours(dataset: &Dataset) -> Result<f64> {
    let arena = dataset.open()?;
    // A process pays once for each page of an arena that it touches, and not in each epoch.
    let mut block = arena.alloc(arena.capacity() / 4 * 3)?;
    block.fill(0);
    block.freeze()?.iter().step_by(4096).for_each(|&byte| _ = black_box(byte));
    let (time, done) = for_a_while(dataset, |batch| {
        for view in arena.get_many(batch)? {
            view.expect("it is there").iter().step_by(4096).for_each(|&byte| _ = black_box(byte));
        }
        Ok(())
    })?;
    anyhow::ensure!(arena.disk_stats().is_some_and(|disk| disk.reads() == done as u64));
    Ok(time / done as f64)
}

fn in_turn(dataset: &Dataset, name: &str, theirs: impl Fn() -> Result<f64>) -> Result<Figure> {
    dataset.fill(&dataset.open()?)?;
    let turn = |_| Ok((dataset.confined(|| ours(dataset))?, dataset.confined(&theirs)?));
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..TURNS).map(turn).collect::<Result<_>>()?;
    Ok(Figure::speedup(median(ours), name, median(theirs), "us"))
}

pub fn against_lmdb(dataset: &Dataset) -> Result<Figure> {
    let lmdb = Lmdb::filled(dataset)?;
    let time = |reads_ahead| {
        let (time, done) = lmdb.opened(reads_ahead, |read| for_a_while(dataset, read))?;
        Ok(time / done as f64)
    };
    let [with, without] = [true, false].map(|reads_ahead| dataset.confined(|| time(reads_ahead)));
    let reads_ahead = with? < without?;
    in_turn(dataset, if reads_ahead { "LMDB" } else { "LMDB with MDB_NORDAHEAD" }, || {
        time(reads_ahead)
    })
}

pub fn against_fio(dataset: &Dataset) -> Result<Figure> {
    let file = dataset.folder("fio")?.join("file");
    crate::filling::write_plainly(dataset, &file)?;
    in_turn(dataset, "fio at depth 64", || fio::random_reads(&file, dataset.value.len(), SECONDS))
}
