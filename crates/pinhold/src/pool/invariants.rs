//! What must hold between a pool's slabs, classes, depots and stacks. Debug builds check it.

use std::sync::atomic::Ordering::Relaxed;

use super::depot::Shelf;
use super::slab::PoolSlab;
use super::stock::{Books, Stock};

/// Checks a pool whose gates are closed and whose slabs are counted.
pub(super) fn check(stock: &Stock, books: &Books) {
    if !cfg!(debug_assertions) {
        return;
    }
    assert!(books.counted && !books.gates_open, "slabs are counted only behind closed gates");
    assert_eq!(stock.totals.count.load(Relaxed), books.slabs.len(), "the count of slabs is wrong");
    let mut sums = vec![ClassSums::default(); stock.classes.len()];
    for slab in books.slabs.values() {
        check_slab(stock, slab);
        let sums = &mut sums[slab.class];
        match slab.size {
            0 => sums.temporary += 1,
            _ => (sums.buffers, sums.idle) = (sums.buffers + slab.buffers, sums.idle + slab.idle),
        }
    }
    // Teardown empties the depots, and from then on keeps only the slabs' counts.
    let has_depots = books.orphan.is_none() && !books.slabs.is_empty();
    for (index, (class, sums)) in stock.classes.iter().zip(sums).enumerate() {
        let (total, temporary) = (class.total.load(Relaxed), class.temporary_used.load(Relaxed));
        assert_eq!(total, sums.buffers, "a class's total is not that of its slabs");
        assert_eq!(temporary, sums.temporary, "a class miscounts its temporary buffers");
        assert!(total <= class.limit, "a class has more buffers than its limit");
        assert_eq!(stock.in_stacks(index), 0, "a stack has buffers behind a closed gate");
        if has_depots {
            let fresh: usize = stock.bins_of(index).map(|bin| bin.depot.len(Shelf::Fresh)).sum();
            assert_eq!(
                stock.in_depots(index),
                sums.idle,
                "depots and slabs differ on what is free"
            );
            assert_eq!(
                class.touched.load(Relaxed) + fresh,
                total,
                "a class miscounts fresh buffers"
            );
        }
    }
}

#[derive(Clone, Default)]
struct ClassSums {
    buffers: usize,
    idle: usize,
    temporary: usize,
}

fn check_slab(stock: &Stock, slab: &PoolSlab) {
    assert_eq!(slab.size, stock.bins[slab.bin].size, "a slab is in a bin of another size");
    let most = slab.share.range().len().checked_div(slab.size).unwrap_or(1);
    assert!((1..=most).contains(&slab.buffers), "a slab's buffers do not fit in it");
    assert!(slab.idle <= slab.buffers, "a slab has more buffers free than it has");
    if stock.settings.checked {
        let out = slab.takers.iter().flatten().count();
        assert_eq!(slab.idle + out, slab.buffers, "a slab's buffer is not either free or out");
    }
}

#[cfg(all(test, debug_assertions, not(loom)))]
mod tests {
    use super::*;
    use crate::Domain;
    use crate::pool::plan::PoolSettings;
    use crate::registrar::Mlock;

    /// Damages a counted pool that has one slab with one buffer out, and checks it again.
    fn check_after(damage: impl FnOnce(&Stock, &mut PoolSlab)) {
        let domain = Domain::builder(Mlock::new()).budget(1 << 20).build().unwrap();
        let stock = Stock::new(&domain.core, PoolSettings::default(), &[(64, 4)]).unwrap();
        assert!(stock.get_slow(64).is_ok());
        let mut locked = stock.books();
        assert!(locked.remove_idle(0, 0).is_empty());
        damage(&stock, locked.books.slabs.values_mut().next().unwrap());
        check(&stock, &locked.books);
    }

    #[test]
    #[should_panic = "more buffers free than it has"]
    fn a_slab_with_too_many_free_buffers_is_caught() {
        check_after(|_, slab| slab.idle = 5);
    }

    #[test]
    #[should_panic = "total is not that of its slabs"]
    fn a_wrong_total_is_caught() {
        check_after(|stock, _| stock.classes[0].total.store(3, Relaxed));
    }

    #[test]
    #[should_panic = "differ on what is free"]
    fn a_buffer_that_is_free_and_out_is_caught() {
        check_after(|stock, slab| stock.bins[0].depot.give_one(Shelf::Returned, slab.buffer(0)));
    }
}
