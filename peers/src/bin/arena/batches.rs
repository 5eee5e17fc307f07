//! `get_many` against single gets. Both sides keep a batch's views, and then drop them.

use anyhow::Result;
use peers::{Figure, Rows, Side, compare, opaque};
use pinhold::{Arena, View};

use crate::sizes::Random;

const BATCH: usize = 256;
type Key = [u8; 14];

pub fn add(rows: &Rows) {
    rows.add("get-many/1M", || Ok(speedup(1_000_000)?.at_least(2.0)));
    rows.add("get-many/10M", || Ok(speedup(10_000_000)?.at_least(2.0)));
}

fn speedup(count: usize) -> Result<Figure> {
    let key = |number| format!("sample/{number:07}").as_bytes().try_into().expect("it fits");
    let (mut keys, mut random): (Vec<Key>, _) = ((0..count).map(key).collect(), Random::new());
    let arena = Arena::anonymous().size(count * 256).create()?;
    keys.iter().try_for_each(|key| arena.put(key, [7; 100]))?;
    (1..count).for_each(|index| keys.swap(index, random.below(index + 1)));
    // Each side has half of the keys, so that neither finds what the other has brought into cache.
    let (ours, theirs) = keys.split_at(count / 2);
    let together = batches("get_many", ours, |keys| arena.get_many(keys).expect("it can be read"));
    let singly = batches("single gets", theirs, |keys| {
        keys.iter().map(|key| arena.get(key).expect("it can be read")).collect()
    });
    Ok(compare(together, singly)?.speedup())
}

/// An operation is one key.
fn batches<'a>(
    name: &str,
    keys: &'a [Key],
    get: impl Fn(&[Key]) -> Vec<Option<View>> + Send + 'a,
) -> Side<'a> {
    Side::one(name, move || {
        let mut batches = keys.chunks_exact(BATCH).cycle();
        move |count: usize| {
            for batch in batches.by_ref().take(count.div_ceil(BATCH)) {
                for view in &get(batch) {
                    opaque(view.as_ref().expect("it is there").as_ptr().addr());
                }
            }
            count.next_multiple_of(BATCH)
        }
    })
}
