//! The directory of extendible hashing, which names each table only once and is never doubled.
//!
//! Table `n` has the tags whose low bits are `n`, except those that a later split took. The directory
//! has a power of two of places, each with the page of a table or 0. Table 0 always exists.

use super::cell::Half;

/// The number of the table that has a tag. No table has a number of more than `depth` bits.
#[inline(always)]
pub(crate) fn table_number(directory: &[Half], tag: u64, depth: u32) -> usize {
    let mut number = tag as usize & ((1 << depth) - 1);
    while number != 0 && directory[number].get() == 0 {
        number ^= 1 << number.ilog2();
    }
    number
}

/// How many low bits the tags of a table share.
pub(crate) fn shared_bits(directory: &[Half], number: usize) -> u32 {
    let is_split_at = |bit: u32| directory.get(number | 1 << bit).is_some_and(|it| it.get() != 0);
    let (own, most) = (usize::BITS - number.leading_zeros(), directory.len().ilog2());
    (own..most).find(|&bit| !is_split_at(bit)).unwrap_or(most)
}
