//! What a transport needs around its I/O: clean and aligned buffers, tokens, and segments.

use std::io::Write;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
use pinhold::registrar::{Limits, Uring};
use pinhold::{Access, Cache, Domain, ErrorKind, InFlight, IoSegment, Pool, Result};
use pinhold_testkit::{Fake, alone, assert_says, page, skip};

use crate::support::*;

#[test]
fn an_empty_buffer_shows_only_what_was_written_to_it() {
    let pool = Rig::new(MIB).pool();
    let mut secret = pool.get(1024).unwrap();
    secret.fill(0x55);
    let start = secret.as_ptr();
    drop(secret);
    let mut buffer = pool.with_capacity(1000).unwrap();
    assert_eq!((buffer.as_ptr(), buffer.len(), buffer.capacity()), (start, 0, 1024));
    buffer.extend_from_slice(b"abc").unwrap();
    buffer.truncate(9);
    buffer.resize(5, b'-').unwrap();
    assert_fails(buffer.extend_from_slice(&[1; 1020]), ErrorKind::InvalidInput, "capacity is 1024");
    assert_fails(buffer.resize(1025, 0), ErrorKind::InvalidInput, "capacity is 1024");
    #[cfg(feature = "bytes")]
    {
        bytes::BufMut::put_u8(&mut buffer, b'!');
        assert_eq!(buffer[5], b'!');
    }
    buffer.truncate(4);
    assert_eq!(*buffer, *b"abc-");
    assert_eq!(buffer.write(&[7; 2000]).unwrap(), 1020);
    buffer.truncate(5);
    let slice = buffer.freeze();
    assert_eq!(*slice, *b"abc-\x07");
    assert_fails(slice.slice(..6), ErrorKind::InvalidInput, "slice of 5 bytes");
}

#[test]
fn an_aligned_get_is_aligned_with_any_classes() {
    let rig = Rig::new(64 * MIB);
    let odd = rig.builder().class(192, 9).class(1536, 9).class(2048, 9).class(3136, 9);
    for pool in [rig.pool(), odd.build().unwrap()] {
        for align in (0..=page().ilog2()).map(|power| 1 << power) {
            for len in [0, 100, 513, 1100, 3000, 5000] {
                let buffers = [(); 4].map(|()| pool.get_aligned(len, align).unwrap());
                assert!(
                    buffers.iter().all(|it| it.as_ptr().addr() % align == 0 && it.len() == len)
                );
            }
        }
        for align in [0, 3, 2 * page()] {
            assert_fails(pool.get_aligned(1, align), ErrorKind::InvalidInput, "a power of two");
        }
        assert_fails(pool.get_aligned(usize::MAX, 8), ErrorKind::InvalidInput, "address space");
        assert_eq!(pool.get_aligned(1100, 512).unwrap().capacity(), 1536);
    }
}

#[test]
fn a_late_completion_never_lands_in_another_owners_buffer() {
    let Ok(mut ring) = IoUring::new(8) else { return skip("no io_uring") };
    let domain = Domain::builder(Uring::new(&ring, 0..8).unwrap()).budget(MIB).build().unwrap();
    let pool = Pool::builder(&domain).node(0).build().unwrap();
    let ((reader, mut writer), mut buffer) = (std::io::pipe().unwrap(), pool.get(4).unwrap());
    let (start, slot) = (buffer.as_mut_ptr(), buffer.key().index());
    let (lent, token) = buffer.in_flight();
    let read = ReadFixed::new(Fd(reader.as_raw_fd()), start, 4, slot).build();
    // SAFETY: the token keeps the buffer until the completion has arrived.
    unsafe { ring.submission().push(&read.user_data(token.into_raw())) }.unwrap();
    ring.submit().unwrap();
    drop(lent.take().expect_err("the read is still waiting"));

    let mut next = pool.get(4).unwrap();
    next.copy_from_slice(b"mine");
    writer.write_all(b"late").unwrap();
    ring.submit_and_wait(1).unwrap();
    let completion = ring.completion().next().unwrap();
    assert_eq!((completion.result(), &*next), (4, &b"mine"[..]));
    // SAFETY: it is the token from above.
    unsafe { InFlight::from_raw(completion.user_data()) }.unwrap().complete();
    let reused = pool.get(4).unwrap();
    assert_eq!((reused.as_ptr(), &*reused), (start.cast_const(), &b"late"[..]));
}

#[test]
fn a_completed_token_gives_the_value_to_its_owner_or_ends_it() {
    let rig = Rig::new(MIB);
    let (pool, cache) = (rig.pool(), Cache::builder(&rig.domain).build().unwrap());
    let (lent, token) = pool.with_capacity(1).unwrap().in_flight();
    assert!(!lent.is_complete());
    on_another_thread(|| token.complete());
    assert!(lent.is_complete() && lent.take().unwrap().is_empty());

    let slice = pool.get(1).unwrap().freeze();
    let (_, for_hold) = find(&rig.domain, &slice).unwrap().in_flight();
    let (_, for_slice) = slice.in_flight();
    let (_, for_owned) = cache.get_owned(vec![0; 100]).unwrap().in_flight();
    drop((pool, cache));
    for (token, regions_before) in [(for_owned, 2), (for_slice, 1), (for_hold, 1)] {
        assert_eq!(rig.fake.live().len(), regions_before);
        token.complete();
    }
    rig.assert_empty();
    // SAFETY: 0 is allowed.
    assert!(unsafe { InFlight::from_raw(0) }.is_none());
}

#[test]
fn a_token_that_is_dropped_keeps_its_buffer_and_says_so() {
    alone(|| {
        logged();
        let pool = Rig::new(MIB).pool();
        let (lent, token) = pool.get(1).unwrap().in_flight();
        drop(token);
        assert_says(&logged(), "kept for good");
        drop(lent.take().unwrap_err());
        assert_eq!(pool.stats().class_for(1).used(), 1);
    });
}

#[test]
fn segments_meet_at_the_borders_of_regions() {
    let rig = Rig::with_limits(MIB, Limits::default().with_max_region_len(UNIT));
    let area = rig.domain.register(&mut private_pages(4 * UNIT)[..3 * UNIT]).unwrap();
    let cut = |segment: IoSegment<Fake>| {
        let (start, key) = (segment.as_ptr().addr(), &segment.key().range);
        assert!(key.start <= start && start + segment.len() <= key.end);
        (start - area.as_ptr().addr(), segment.len())
    };
    let segments = |from, len| {
        rig.domain.segments(area.as_ptr().wrapping_add(from), len, Access::LOCAL_WRITE).unwrap()
    };
    for (offsets, expected) in [
        (10..2 * UNIT + 5, vec![(10, UNIT - 10), (UNIT, UNIT), (2 * UNIT, 5)]),
        (UNIT..2 * UNIT, vec![(UNIT, UNIT)]),
        (7..7, vec![]),
    ] {
        let found = segments(offsets.start, offsets.len()).map(Result::unwrap);
        assert_eq!(Vec::from_iter(found.map(cut)), expected);
        assert_eq!(
            Vec::from_iter(area.registration().segments(offsets).unwrap().map(cut)),
            expected
        );
    }
    let short = segments(UNIT - 5, 10).max_len(3).map(|segment| segment.unwrap().len());
    assert_eq!(Vec::from_iter(short), [3, 2, 3, 2]);

    let mut past_the_end = segments(3 * UNIT - 1, 9);
    assert_eq!(past_the_end.next().unwrap().unwrap().len(), 1);
    assert_fails(past_the_end.next().unwrap(), ErrorKind::NotFound, "Register them first");
    assert!(past_the_end.next().is_none());
    let too_long = area.registration().segments(0..3 * UNIT + 1).map(drop);
    assert_fails(too_long, ErrorKind::InvalidInput, "Stay within");
    let mut remote = rig.domain.segments(area.as_ptr(), 1, Access::REMOTE_READ).unwrap();
    assert_fails(remote.next().unwrap(), ErrorKind::NotFound, "REMOTE_READ");
    assert_eq!(rig.domain.cost(area[1..].as_ptr(), page()).unwrap(), 2 * page());
}
