//! Handing blocks of 4 KiB from one process to another. The sender writes a number into each, and
//! the receiver, which is timed, checks it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::Result;
use peers::{Mapping, Side, Work};
use pinhold::{Arena, Handle};

/// The most blocks that are on their way, on either side of the comparison.
pub const QUEUE: usize = 256;

/// The work of repeating `step` until enough is done or the queue is in the way.
pub fn while_able(mut step: impl FnMut() -> bool) -> impl Work {
    move |count: usize| (0..count).take_while(|_| step()).count()
}

/// A place in a ring with one sender and one receiver, which pinhold leaves to its user.
#[repr(align(64))]
struct Place {
    is_full: AtomicU64,
    handle: [AtomicU64; 2],
}

pub fn through(arena: &Arena) -> Result<Side<'_>> {
    let shared = Box::leak(Box::new(Mapping::shared(size_of::<[Place; QUEUE]>())?));
    // SAFETY: the mapping is aligned, large enough and all zero, and stays for good.
    let ring: &[Place; QUEUE] = unsafe { &*shared.as_ptr().cast() };
    let receive = move || {
        let (arena, mut number) = (Arena::from_fd(arena).expect("it can be opened"), 0usize);
        while_able(move || {
            let place = &ring[number % QUEUE];
            // Acquire and Release: `is_full` passes the place back and forth.
            if place.is_full.load(Acquire) == 0 {
                return false;
            }
            let words = place.handle.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
            place.is_full.store(0, Release);
            let handle = Handle::from_bytes(words.as_flattened().try_into().expect("16 bytes"));
            let block = arena.claim(handle).expect("it is claimed once");
            assert_eq!(block[..8], number.to_ne_bytes());
            number += 1;
            true
        })
    };
    let send = move || {
        let (arena, mut number) = (Arena::from_fd(arena).expect("it can be opened"), 0usize);
        while_able(move || {
            let place = &ring[number % QUEUE];
            // Acquire and Release: as for the receiver.
            if place.is_full.load(Acquire) != 0 {
                return false;
            }
            let mut block = arena.alloc(4096).expect("there is room");
            block[..8].copy_from_slice(&number.to_ne_bytes());
            for (word, bytes) in place.handle.iter().zip(block.export().to_bytes().as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
            place.is_full.store(1, Release);
            number += 1;
            true
        })
    };
    Ok(Side::one("pinhold", receive).beside(send))
}
