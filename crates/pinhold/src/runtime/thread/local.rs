//! The hot paths' thread-local: two numbers.

use std::cell::Cell;

thread_local! {
    static NUMBERS: [Cell<u32>; 2] = const { [Cell::new(0), Cell::new(0)] };
}

#[inline(always)]
pub(super) fn load<const WHICH: usize>() -> u32 {
    NUMBERS.with(|numbers| numbers[WHICH].get())
}

pub(super) fn store(values: [u32; 2]) {
    NUMBERS.with(|cells| cells.iter().zip(values).for_each(|(cell, value)| cell.set(value)));
}
