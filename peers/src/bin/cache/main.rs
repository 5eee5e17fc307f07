//! The cache's rows: getting and releasing a registration, against UCX's `ucs_rcache`.

mod allocator;
mod buffers;
mod hit_rate;
mod remote;
mod subject;
mod ucx;

use std::alloc::System;
use std::time::Instant;

use anyhow::{Result, ensure};
use peers::{Figure, Pairs, Rows, compare, median, resident_bytes};
use pinhold::TrackingAllocator;

use buffers::{SIZE, Span, at_random, declare, in_order, mapped, page_size, tracked};
use subject::{InLists, Limits, Pinhold, Remote, Subject};
use ucx::{Package, Ucx};

#[global_allocator]
static HEAP: TrackingAllocator<System> = TrackingAllocator::new(System);

/// Limits that are on, and leave room for every buffer.
const ROOMY: Limits = Limits::regions(1 << 14);
/// Limits under which a tour of [`TOO_MANY`] buffers only misses and evicts.
const TIGHT: Limits = Limits::regions(2048);
const TOO_MANY: usize = 8192;
const MILLION: usize = 1_000_000;

fn main() {
    let rows = Rows::new("cache");
    for (name, ucx) in [("ucx-newest", Package::CondaForge), ("ucx-debian", Package::Debian)] {
        let add = |case: &str, target: Option<f64>, measure: &dyn Fn() -> Result<Pairs>| {
            rows.add(&format!("{name}/{case}"), || {
                let figure = measure()?.speedup();
                Ok(match target {
                    Some(target) if ucx == Package::CondaForge => figure.at_least(target),
                    _ => figure,
                })
            });
        };
        add("hit/one-thread", Some(3.5), &|| hits(ucx, &own_buffers(1)));
        add("hit/two-threads", Some(50.0), &|| hits(ucx, &own_buffers(2)));
        add("hit/10000-buffers", Some(3.0), &|| hits(ucx, &[at_random(&tracked(10_000))]));
        add("hit/remote", None, &|| {
            let routes = own_buffers(1);
            only_hits((&Remote(Pinhold::new(ROOMY)?), &routes), (&Ucx::unlimited(ucx, 1)?, &routes))
        });
        add("hit/beside-misses", None, &|| hits_beside_misses(ucx));
        add("hit/watched", None, &|| hits(ucx, &[in_order(&mapped(64, SIZE)?)]));
        add("hit/watched-in-lists-of-64", Some(1.0), &|| watched_in_lists(ucx));
        add("miss/tracked", None, &|| misses(ucx, tracked(TOO_MANY)));
        add("miss/watched", Some(0.6), &|| misses(ucx, mapped(TOO_MANY, SIZE)?));
    }

    rows.add("two-threads/own-buffers", || Ok(scaling(&own_buffers(2))?.at_most(1.15)));
    rows.add("two-threads/same-buffer", || {
        Ok(scaling(&vec![in_order(&tracked(1)); 2])?.at_most(1.15))
    });
    rows.add("remote-against-local/hit", || {
        let (remote, local) = (Remote(Pinhold::new(ROOMY)?), Pinhold::new(ROOMY)?);
        let routes = own_buffers(1);
        Ok(only_hits((&remote, &routes), (&local, &routes))?.cost().at_most(1.5))
    });
    for (case, hits) in [("hit", true), ("miss", false)] {
        rows.add(&format!("remote-lengths/{case}/2000-entries"), || {
            Ok(remote::many_against_few(2000, hits)?.at_most(3.0))
        });
        rows.add(&format!("remote-lengths/{case}/20000-entries"), || {
            remote::many_against_few(20_000, hits)
        });
    }
    rows.add("allocator/small", || Ok(allocator::overhead()?.at_most(1.5)));
    for skew in [0.7, 1.0] {
        rows.add(&format!("hit-rate/zipf-{skew:.1}"), || {
            Ok(hit_rate::against_lru(skew)?.at_least(-2.0))
        });
    }
    rows.add("million/first-hit", || Ok(first_hits()?.at_least(1.0)));
    rows.add("million/hit", || {
        let (ours, theirs, route) = a_million_regions()?;
        let routes = [route];
        Ok(only_hits((&ours, &routes), (&theirs, &routes))?.speedup())
    });
    rows.add("million/memory-per-region", memory_per_region);
}

/// A route for each thread, through 64 buffers of its own.
fn own_buffers(threads: usize) -> Vec<Vec<Span>> {
    (0..threads).map(|_| in_order(&tracked(64))).collect()
}

/// Times two sides, each a cache and its threads' routes, and checks that they only hit.
fn only_hits(
    (ours, our_routes): (&impl Subject, &[Vec<Span>]),
    (theirs, their_routes): (&impl Subject, &[Vec<Span>]),
) -> Result<Pairs> {
    our_routes.iter().for_each(|route| ours.visit(route));
    their_routes.iter().for_each(|route| theirs.visit(route));
    let registrations = || [ours.registrations(), theirs.registrations()];
    let before = registrations();
    let pairs = compare(ours.side(our_routes), theirs.side(their_routes))?;
    let after = registrations();
    ensure!(
        after == before,
        "these were not hits: registrations rose from {before:?} to {after:?}"
    );
    Ok(pairs)
}

fn hits(ucx: Package, routes: &[Vec<Span>]) -> Result<Pairs> {
    only_hits((&Pinhold::new(ROOMY)?, routes), (&Ucx::unlimited(ucx, routes.len())?, routes))
}

/// Both caches with a million regions that have had no hit, and a route through all of those.
fn a_million_regions() -> Result<(Pinhold, Ucx, Vec<Span>)> {
    let pages = mapped(MILLION, page_size())?;
    declare(&pages)?;
    let ours = Pinhold::new(Limits::regions(2 * MILLION))?;
    let theirs = Ucx::unlimited(Package::CondaForge, 1)?;
    // The order is not the route's, or a route would walk through each cache's records in order.
    ours.visit(&pages);
    theirs.visit(&pages);
    Ok((ours, theirs, at_random(&pages)))
}

/// A region has only one first hit, so the sides take turns through a single tour.
fn first_hits() -> Result<Figure> {
    fn time(cache: &impl Subject, spans: &[Span]) -> f64 {
        let start = Instant::now();
        cache.visit(spans);
        start.elapsed().as_nanos() as f64 / spans.len() as f64
    }
    let (ours, theirs, route) = a_million_regions()?;
    let turns = route.chunks(1000).map(|spans| (time(&ours, spans), time(&theirs, spans)));
    let (our_times, their_times) = turns.unzip();
    let made = [ours.registrations(), theirs.registrations()];
    ensure!(made == [MILLION; 2], "these were not hits: there were {made:?} registrations");
    Ok(Figure::speedup(median(our_times), &theirs.name(), median(their_times), "ns"))
}

/// Hits on watched memory through `get_many`. UCX has no such call, and gets one range at a time.
fn watched_in_lists(ucx: Package) -> Result<Pairs> {
    let routes = [in_order(&mapped(InLists::LEN, SIZE)?)];
    only_hits((&InLists(Pinhold::new(ROOMY)?), &routes), (&Ucx::unlimited(ucx, 1)?, &routes))
}

/// What a hit costs on two threads, against one.
fn scaling(routes: &[Vec<Span>]) -> Result<Figure> {
    let cache = Pinhold::new(ROOMY)?;
    Ok(only_hits((&cache, routes), (&cache, &routes[..1]))?.cost())
}

/// A miss, with the eviction that it causes.
fn misses(ucx: Package, route: Vec<Span>) -> Result<Pairs> {
    fn check(cache: &impl Subject, route: &[Span]) -> Result<()> {
        (0..2).for_each(|_| cache.visit(route));
        let hits = (2 * route.len()).saturating_sub(cache.registrations());
        ensure!(hits == 0, "{} hit {hits} times on a route that should only miss", cache.name());
        Ok(())
    }
    let (ours, theirs) = (Pinhold::new(TIGHT)?, Ucx::new(ucx, TIGHT, 1)?);
    check(&ours, &route)?;
    check(&theirs, &route)?;
    let routes = [route];
    compare(ours.side(&routes), theirs.side(&routes))
}

/// One thread's hits, while another misses and evicts as fast as its cache lets it.
fn hits_beside_misses(ucx: Package) -> Result<Pairs> {
    let (ours, theirs) = (Pinhold::new(TIGHT)?, Ucx::new(ucx, TIGHT, 2)?);
    let (hot, cold) = (own_buffers(1), tracked(TOO_MANY));
    compare(
        ours.side(&hot).beside(|| ours.tour(&cold)),
        theirs.side(&hot).beside(|| theirs.tour(&cold)),
    )
}

/// What the process grows by, for the cache and for tracking together.
fn memory_per_region() -> Result<Figure> {
    let regions = mapped(MILLION, page_size())?;
    let before = resident_bytes()?;
    declare(&regions)?;
    let cache = Pinhold::new(Limits::regions(2 * MILLION))?;
    (0..2).for_each(|_| cache.visit(&regions));
    ensure!(cache.registrations() == MILLION, "it made {} regions", cache.registrations());
    Ok(Figure::value((resident_bytes()? - before) as f64 / MILLION as f64, "bytes"))
}
