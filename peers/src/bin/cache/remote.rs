//! Remote requests of many lengths from one buffer, as a rendezvous protocol makes them.

use anyhow::{Result, ensure};
use peers::{Figure, Idle, Side, compare, each, opaque};
use pinhold::{Access, Cache, Domain};

const BUFFER: usize = 1 << 20;

/// A cache with room for `entries`, and the lengths that go round through it.
struct Sender {
    cache: Cache<Idle>,
    entries: usize,
    lengths: Vec<usize>,
    buffer: Vec<u8>,
}

impl Sender {
    fn new(entries: usize, lengths: usize) -> Result<Self> {
        let domain = Domain::builder(Idle::default()).budget(1 << 40).build()?;
        let cache = Cache::builder(&domain).max_regions(entries).build()?;
        let mut lengths = Vec::from_iter((0..lengths).map(|at| BUFFER - at * (BUFFER / lengths)));
        fastrand::Rng::with_seed(1).shuffle(&mut lengths);
        let sender = Self { cache, entries, lengths, buffer: vec![0; BUFFER] };
        sender.lengths.iter().for_each(|&len| sender.send(len));
        Ok(sender)
    }

    fn send(&self, len: usize) {
        // SAFETY: the buffer outlives the hold, and the registrar has no peers.
        let hold = unsafe { self.cache.get_raw(self.buffer.as_ptr(), len, Access::REMOTE_READ) };
        opaque(*hold.expect("the registrar never refuses").key() as usize);
    }

    fn side(&self) -> Side<'_> {
        let mut lengths = self.lengths.iter().cycle();
        let send = move || self.send(*lengths.next().expect("it is a cycle"));
        Side::one(format!("pinhold with {} entries", self.entries), || each(send))
    }
}

/// What a request costs with that many entries, against 200. They are all hits, or else all misses
/// that evict.
pub fn many_against_few(entries: usize, hits: bool) -> Result<Figure> {
    let sender = |entries| Sender::new(entries, if hits { entries } else { 4 * entries });
    let (many, few) = (sender(entries)?, sender(200)?);
    let pairs = compare(many.side(), few.side())?;
    for Sender { cache, entries, .. } in [&many, &few] {
        let stats = cache.stats();
        let is_pure = if hits { stats.misses() == *entries as u64 } else { stats.hits() == 0 };
        ensure!(is_pure && stats.uncached() == 0, "hits and misses were mixed: {stats:?}");
    }
    Ok(pairs.cost())
}
