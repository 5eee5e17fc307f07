//! The C library's rows. The hooks are preloaded, and the peers are those of the pool and the cache.

#[allow(dead_code)]
#[path = "../cache/buffers.rs"]
mod buffers;
#[path = "../pool/hpx.rs"]
mod hpx;
mod library;
#[allow(dead_code)]
#[path = "../cache/subject.rs"]
mod subject;
#[allow(dead_code)]
#[path = "../cache/ucx.rs"]
mod ucx;

use anyhow::ensure;
use peers::{Rows, compare};

use buffers::{in_order, tracked};
use library::Library;
use subject::{Limits, Subject};
use ucx::{Package, Ucx};

const LIMITS: Limits = Limits::regions(1 << 14);
const KIB: usize = 1 << 10;

fn main() {
    let rows = Rows::new("c");
    for (case, threads, [hit, pool]) in
        [("one-thread", 1, [3.0, 1.5]), ("two-threads", 2, [25.0; 2])]
    {
        rows.add(&format!("ucx-newest/hit/{case}"), || {
            let (ours, theirs) =
                (Library::new(LIMITS)?, Ucx::unlimited(Package::CondaForge, threads)?);
            // Here the global allocator is plain `malloc`.
            let routes = Vec::from_iter((0..threads).map(|_| in_order(&tracked(64))));
            let subjects: [&dyn Fn() -> usize; 2] =
                [&|| ours.registrations(), &|| theirs.registrations()];
            let before = subjects.map(|count| count());
            let pairs = compare(ours.side(&routes), theirs.side(&routes))?;
            let hits_only = subjects.map(|count| count() - 64 * threads) == before;
            ensure!(hits_only, "a side did not register each buffer exactly once");
            Ok(pairs.speedup().at_least(hit))
        });
        rows.add(&format!("hpx/{case}"), || {
            let pairs =
                compare(Library::new(LIMITS)?.pool(KIB, threads), hpx::singly(KIB, threads)?)?;
            Ok(pairs.speedup().at_least(pool))
        });
    }
    rows.add("remote-against-local/hit", || {
        let local = Library::new(LIMITS)?;
        let (remote, before) = (local.remote(), local.registrations());
        // The sides share a cache, so each has buffers of its own.
        let [ours, theirs] = [(); 2].map(|()| [in_order(&tracked(64))]);
        let pairs = compare(remote.side(&ours), local.side(&theirs))?;
        ensure!(local.registrations() == before + 128, "a buffer was not registered exactly once");
        Ok(pairs.cost().at_most(1.5))
    });
    for (case, size, target) in [("small", 64, Some(3.0)), ("64KiB", 64 * KIB, None)] {
        rows.add(&format!("hooks/malloc-{case}"), || {
            let library = Library::new(LIMITS)?;
            let [hooked, plain] = library.heaps(size);
            let figure = compare(hooked, plain)?.excess();
            Ok(match target {
                Some(target) => figure.at_most(target),
                None => figure,
            })
        });
    }
}
