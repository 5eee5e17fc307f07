//! Atomics that lie in mapped memory and that loom can still see.
//!
//! During a model, each word that is used gets a *shadow*: a loom atomic that holds the word's
//! difference from memory, which stays as it was. So every run starts from the same arena.
//!
//! loom takes SeqCst accesses for AcqRel ones. So a SeqCst exchange is followed by a SeqCst fence
//! here, which is how compilers build one on several processors. A load gets no fence.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

type Shadow = Rc<loom::sync::atomic::AtomicU64>;

/// The most words that one run may use.
const WORDS: usize = 128;

struct Shadows {
    unused: Vec<Shadow>,
    by_address: HashMap<usize, Shadow>,
}

thread_local! {
    // All the threads of a model run on one thread of the system, and so share this.
    static SHADOWS: RefCell<Option<Shadows>> = const { RefCell::new(None) };
}

/// Makes one run of a model. Its first thread makes all the shadows, since loom demands that the
/// making of an atomic comes before every use.
pub(crate) fn with_shadows(run: impl FnOnce()) {
    let unused = (0..WORDS).map(|_| Shadow::default()).collect();
    SHADOWS.set(Some(Shadows { unused, by_address: HashMap::new() }));
    run();
    SHADOWS.set(None);
}

fn shadow_of<T>(word: &T) -> Option<Shadow> {
    SHADOWS.with_borrow_mut(|shadows| {
        let Shadows { unused, by_address } = shadows.as_mut()?;
        let unused = || unused.pop().expect("the model uses too many words");
        Some(by_address.entry(std::ptr::from_ref(word).addr()).or_insert_with(unused).clone())
    })
}

macro_rules! shadowed {
    ($name:ident, $number:ty) => {
        #[repr(transparent)]
        pub(super) struct $name(std::sync::atomic::$name);

        impl $name {
            pub(super) fn load(&self, order: Ordering) -> $number {
                self.0.load(Relaxed) ^ shadow_of(self).map_or(0, |it| it.load(order) as $number)
            }

            pub(super) fn store(&self, value: $number, order: Ordering) {
                match shadow_of(self) {
                    Some(shadow) => shadow.store((self.0.load(Relaxed) ^ value).into(), order),
                    None => self.0.store(value, order),
                }
            }
        }
    };
}

shadowed!(AtomicU32, u32);
shadowed!(AtomicU64, u64);

impl AtomicU64 {
    pub(super) const fn new(value: u64) -> Self {
        Self(std::sync::atomic::AtomicU64::new(value))
    }

    pub(super) fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        let Some(shadow) = shadow_of(self) else {
            return self.0.compare_exchange(old, new, success, failure);
        };
        let base = self.0.load(Relaxed);
        let outcome = shadow.compare_exchange(old ^ base, new ^ base, success, failure);
        if outcome.is_ok() && success == SeqCst {
            loom::sync::atomic::fence(SeqCst);
        }
        outcome.map(|_| old).map_err(|seen| seen ^ base)
    }

    pub(super) fn fetch_add(&self, amount: u64, order: Ordering) -> u64 {
        self.update(order, |value| value.wrapping_add(amount))
    }

    pub(super) fn fetch_max(&self, floor: u64, order: Ordering) -> u64 {
        self.update(order, |value| value.max(floor))
    }

    fn update(&self, order: Ordering, change: impl Fn(u64) -> u64) -> u64 {
        let mut seen = self.0.load(Relaxed);
        loop {
            match self.compare_exchange(seen, change(seen), order, Relaxed) {
                Ok(old) => return old,
                Err(other) => seen = other,
            }
        }
    }
}
