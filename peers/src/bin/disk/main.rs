//! The disk tier's rows: cold reads against LMDB and fio, filling, hits, and reopening.
//!
//! The files lie in the folder for temporary files, so set `TMPDIR` to the disk to measure.

mod filling;
mod fio;
mod lmdb;
mod reading;
mod store;

use peers::{Figure, Rows, Side, compare, each, median, opaque};
use pinhold::Arena;

use store::{Dataset, GIB, MIB};

fn gets<'a>(name: &str, arena: &'a Arena, dataset: &Dataset) -> Side<'a> {
    let mut keys = dataset.shuffled().into_iter().cycle();
    Side::one(name, move || {
        each(move || {
            let view = arena.get(keys.next().expect("it is a cycle")).expect("it can be read");
            opaque(view.expect("it is there").as_ptr().addr());
        })
    })
}

fn main() {
    let rows = Rows::new("disk");
    for (scale, times) in [("", 1), ("ten-times/", 10)] {
        for (case, len) in [("150KB", 150_528), ("4KB", 4096)] {
            let dataset = || Dataset::new(times * GIB / len, len, times * 128 * MIB);
            rows.add(&format!("{scale}reads/lmdb/{case}"), || {
                Ok(reading::against_lmdb(&dataset()?)?.at_least(3.0))
            });
            rows.add(&format!("{scale}reads/fio/{case}"), || {
                Ok(reading::against_fio(&dataset()?)?.at_least(0.8))
            });
            rows.add(&format!("{scale}fill/{case}"), || {
                Ok(filling::against_plain_writes(&dataset()?)?.at_least(0.7))
            });
        }
        rows.add(&format!("{scale}hit"), || {
            let dataset = Dataset::new(times * 100_000, 100, times * 64 * MIB)?;
            let (with, without) =
                (dataset.open()?, Arena::anonymous().size(dataset.memory).create()?);
            [&with, &without].into_iter().try_for_each(|arena| dataset.fill(arena))?;
            let pairs =
                compare(gets("a disk", &with, &dataset), gets("no disk", &without, &dataset))?;
            anyhow::ensure!(
                with.disk_stats().is_some_and(|it| it.reads() == 0),
                "the disk was read"
            );
            Ok(pairs.cost().at_most(1.1))
        });
        rows.add(&format!("{scale}reopen/million-keys"), || {
            let dataset = Dataset::new(times * 1_000_000, 100, times * 128 * MIB)?;
            dataset.fill(&dataset.open()?)?;
            let seconds = (0..3).map(|_| {
                dataset.chill()?;
                let (seconds, arena) = store::timed(|| dataset.open());
                anyhow::ensure!(arena?.key_count()? == dataset.count, "keys are missing");
                Ok(seconds / times as f64)
            });
            Ok(Figure::value(median(seconds.collect::<Result<_, _>>()?), "s").at_most(2.0))
        });
        rows.add(&format!("{scale}memory-for-each-key"), || {
            let dataset = Dataset::new(times * 1_000_000, 100, times * 128 * MIB)?;
            let arena = dataset.open()?;
            dataset.fill(&arena)?;
            let bytes = arena.disk_stats().map_or(0, |disk| disk.catalog_bytes());
            Ok(Figure::value(bytes as f64 / dataset.count as f64, "bytes"))
        });
    }
}
