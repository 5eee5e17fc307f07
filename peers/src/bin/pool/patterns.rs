//! The ways in which buffers are taken and returned. An operation is one `get` and one drop.

use std::mem::MaybeUninit;

use peers::{Idle, Side, each, opaque};
use pinhold::{Buffer, Pool, Stash};

use crate::sources::Source;

const BURST: usize = 64;
/// Buffers cross to the other thread in batches, so that the queue's own cost stays small.
const BATCH: usize = 32;
const QUEUE: usize = 1024;

/// A buffer whose size the compiler cannot foresee, and whose address it must have.
#[inline(always)]
fn get<S: Source>(source: &S, size: usize) -> S::Buffer {
    let (buffer, address) = source.get(opaque(size));
    opaque(address);
    buffer
}

/// Each of `threads` threads drops a buffer before it takes the next. It keeps one other buffer
/// throughout, since mimalloc takes a slower path for a free that leaves its page empty.
pub fn singly(source: &impl Source, size: usize, threads: usize) -> Side<'_> {
    Side::new(source.name(), threads, move |_| {
        let kept = get(source, size);
        each(move || {
            let _keep = &kept;
            drop(get(source, size));
        })
    })
}

/// Each of `threads` threads takes a burst of buffers, then drops them in the same order.
pub fn bursts(source: &impl Source, size: usize, threads: usize) -> Side<'_> {
    Side::new(source.name(), threads, move |_| {
        let mut held = Vec::with_capacity(BURST);
        move |count: usize| {
            for _ in 0..count.div_ceil(BURST) {
                held.extend((0..BURST).map(move |_| get(source, size)));
                held.clear();
            }
            count.next_multiple_of(BURST)
        }
    })
}

/// As many as DPDK's largest cache for a core has.
const STASHED: usize = 512;

#[inline(always)]
fn get_from(stash: &mut Stash<Idle>) -> Buffer<Idle> {
    let buffer = stash.get().expect("the budget has room");
    opaque(buffer.as_ptr().addr());
    buffer
}

/// Like [`singly`], through a stash for each thread. Its address is opaque, as that of DPDK's pool
/// is, so that the compiler cannot join a put and the next get.
pub fn stashed_singly(pool: &Pool<Idle>, size: usize, threads: usize) -> Side<'_> {
    Side::new("a stash", threads, move |_| {
        let mut stash = pool.stash(size, STASHED).expect("the count is within the limit");
        each(move || {
            let buffer = get_from(&mut stash);
            stash.put(buffer);
            opaque((&raw mut stash).expose_provenance());
        })
    })
}

/// Like [`bursts`], through a stash for each thread, and into an array as on DPDK's side.
pub fn stashed_bursts(pool: &Pool<Idle>, size: usize, threads: usize) -> Side<'_> {
    Side::new("a stash", threads, move |_| {
        let mut stash = pool.stash(size, STASHED).expect("the count is within the limit");
        move |count: usize| {
            for _ in 0..count.div_ceil(BURST) {
                let mut held = [const { MaybeUninit::uninit() }; BURST];
                for place in &mut held {
                    place.write(get_from(&mut stash));
                }
                for place in &held {
                    // SAFETY: each place was just filled, and is read once.
                    stash.put(unsafe { place.assume_init_read() });
                }
            }
            count.next_multiple_of(BURST)
        }
    })
}

/// One thread takes buffers and sends them to another, which drops them.
pub fn across_threads(source: &impl Source, size: usize) -> Side<'_> {
    let (mut sender, mut receiver) = rtrb::RingBuffer::new(QUEUE);
    let send = in_batches(move || {
        let batch = sender.write_chunk_uninit(BATCH).ok()?;
        Some(batch.fill_from_iter((0..BATCH).map(|_| get(source, size))))
    });
    let receive = in_batches(move || {
        receiver.read_chunk(BATCH).ok()?.commit_all();
        Some(BATCH)
    });
    Side::one(source.name(), || send).beside(|| receive)
}

/// The work of repeating `batch` until enough is done or the queue is in the way.
fn in_batches(mut batch: impl FnMut() -> Option<usize> + Send) -> impl peers::Work + Send {
    move |count: usize| (0..count.div_ceil(BATCH)).map_while(|_| batch()).sum()
}
