//! Views against whatever frees their bytes.

use super::{Bytes, Stage, allocate, allocate_as, protect, race};
use crate::arena::format::{Kind, PAGE};
use crate::arena::heap::Spot;
use crate::arena::keys::Entry;
use crate::arena::shared::{Client, Patience, SpareCursor};

pub(super) const KEY: &[u8] = b"key";

/// A block with an entry for `KEY` that is not in the index yet.
pub(super) fn new_entry(client: Client<'_>) -> (Spot<'_>, Entry<'_>) {
    let spot = allocate(client, PAGE);
    let (end, value) = (spot.offset + PAGE, spot.offset..spot.offset + 8);
    // SAFETY: the client owns the whole block.
    (spot, unsafe { Entry::write(client.segment, end, KEY, value, false) }.unwrap())
}

/// A reader that has a lane, and a writer that has stored `KEY` in this block and entry.
fn stored(stage: &Stage) -> (Client<'_>, Client<'_>, Spot<'_>, Entry<'_>) {
    let (reader, writer) = (stage.client(0), stage.client(1));
    let (spot, entry) = new_entry(writer);
    writer.lock_keys(Patience::Full).unwrap().insert(&entry, true).unwrap();
    reader.take_lane().unwrap();
    (reader, writer, spot, entry)
}

/// Looks `KEY` up with a hazard in the first lane, and has `read` use the value at the line found.
pub(super) fn get(reader: Client<'_>, is_staged: bool, read: impl FnOnce(u64)) -> bool {
    let protect =
        |line| reader.protect(line, Some(&reader.segment.lanes()[0]), &SpareCursor::at(0));
    let mut found = None;
    if is_staged {
        let keep = |it| {
            found = it;
            Ok(())
        };
        reader.segment.find_group(&[KEY], protect, keep).unwrap();
    } else {
        found = reader.segment.find(KEY, protect).unwrap();
    }
    found.map(|(entry, _trial)| read(entry.line)).is_some()
}

#[test]
fn a_removed_value_is_not_freed_under_its_reader() {
    [false, true].into_iter().for_each(get_against_removal);
}

fn get_against_removal(is_staged: bool) {
    let stage = Stage::new();
    let (reader, writer, spot, _) = stored(stage);
    stage.check(move || {
        let value = Bytes::default();
        let reused = value.clone();
        let remove = || {
            let keys = writer.lock_keys(Patience::Full).unwrap();
            let (slot, entry) = keys.lookup(KEY).unwrap().unwrap();
            keys.unlink(slot, &entry);
            keys.collect_garbage().unwrap();
            if !spot.record.state().is_block() {
                reused.write();
            }
        };
        race(move || get(reader, is_staged, |_| value.read()), remove);
    });
}

#[test]
fn an_evicted_value_has_no_reader_and_one_that_has_stays() {
    let stage = Stage::new();
    let (reader, writer, spot, entry) = stored(stage);
    stage.check(move || {
        let value = Bytes::default();
        let reused = value.clone();
        let evict = || {
            let keys = writer.lock_keys(Patience::Full).unwrap();
            let victim = keys.victim(entry.state(), false).unwrap().unwrap();
            if keys.take_over(vec![victim]).unwrap() == Some(vec![spot.offset]) {
                reused.write();
            }
            assert_eq!(keys.lookup(KEY).unwrap().is_some(), spot.record.state() == entry.state());
        };
        race(move || get(reader, false, |_| value.read()), evict);
    });
}

#[test]
fn a_reader_finds_the_old_value_or_the_new_one_whole() {
    [false, true].into_iter().for_each(get_against_replacement);
}

fn get_against_replacement(is_staged: bool) {
    let stage = Stage::new();
    let (reader, writer) = (stage.client(0), stage.client(1));
    let ((old_spot, old), (_, new)) = (new_entry(writer), new_entry(writer));
    writer.lock_keys(Patience::Full).unwrap().insert(&old, true).unwrap();
    reader.take_lane().unwrap();
    let new_line = new.line;
    stage.check(move || {
        let values = <[Bytes; 2]>::default();
        let [old_value, new_value] = values.clone();
        let replace = || {
            new_value.write();
            let keys = writer.lock_keys(Patience::Full).unwrap();
            keys.insert(&new, true).unwrap();
            keys.collect_garbage().unwrap();
            if !old_spot.record.state().is_block() {
                old_value.write();
            }
        };
        let read = move |line| values[usize::from(line == new_line)].read();
        assert!(
            race(move || get(reader, is_staged, read), replace).0,
            "a key that stayed was missed"
        );
    });
}

#[test]
fn a_frozen_block_goes_with_its_last_view_and_no_sooner() {
    let stage = Stage::new();
    let clients = [0, 1].map(|index| stage.client(index));
    let spot = allocate_as(clients[0], PAGE, Kind::Frozen.with(1));
    let hazards = clients.map(|client| protect(client, spot.frozen_line(), 0));
    stage.check(move || {
        let drop_view = move |index: usize, bytes: &Bytes| {
            bytes.read();
            hazards[index].set(0);
            clients[index].free_unless_viewed(spot.frozen_line()).unwrap();
        };
        let bytes = Bytes::default();
        let other = bytes.clone();
        race(
            move || drop_view(0, &other),
            || {
                drop_view(1, &bytes);
                if !spot.record.state().is_block() {
                    bytes.write();
                }
            },
        );
        assert!(!spot.record.state().is_block(), "the block outlived its views");
    });
}

#[test]
fn scans_reach_a_hazard_that_is_taken_while_the_reach_is_shortened() {
    let stage = Stage::new();
    let (reader, writer) = (stage.client(0), stage.client(1));
    let burst = Vec::from_iter((0..36).map(|_| protect(reader, 1, 0)));
    burst.iter().for_each(|hazard| _ = reader.clear_hazard(hazard));
    stage.check(move || {
        race(move || _ = protect(reader, 7, 30), || writer.shorten_reach());
        assert!(writer.protected().contains(7));
    });
}
