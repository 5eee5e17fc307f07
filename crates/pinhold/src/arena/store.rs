//! Storing a value: its block, its key's block, and its slot in the index.

use std::hint::black_box;

use super::backing::{Backing, Written};
use super::block::Block;
use super::format::{LINE, PAGE, flag};
use super::heap::{Shape, Spot};
use super::keys::{Entry, Insertion, LockedKeys, Purpose, check_key};
use super::opened::Arena;
use super::room::Home;
use super::shared::{Client, Patience};
use crate::runtime::callback::say;
use crate::{Error, ErrorKind, Rejected, Result};

/// Up to this length a value's block is made with room for its key. Beyond it, that room could
/// cost far more than a block for the key alone.
const SMALL: usize = 1024;

/// What is shown a new entry once, with no lock held, before the entry can be in the index. A
/// hazard that it takes protects the value from the start. Its error is the put's.
type Preview<'a> = &'a mut dyn FnMut(&Entry<'_>) -> Result<()>;

/// How a value is stored. By default, it is stored only if its key has none.
#[derive(Default)]
pub(super) struct Terms<'a> {
    pub(super) replace: bool,
    /// Keys that start with this are not evicted to make room.
    pub(super) spared: Option<&'a [u8]>,
    pub(super) preview: Option<Preview<'a>>,
    /// For a copy of what a disk has: whether that is still the key's value. It is asked while the
    /// keys are locked. A copy can be done without, so it waits only briefly for that lock.
    pub(super) is_current: Option<&'a dyn Fn() -> bool>,
}

impl Arena {
    /// Stores a copy of `value`, and says whether it did.
    #[inline]
    pub(super) fn store_copy(&self, key: &[u8], value: &[u8], terms: Terms<'_>) -> Result<bool> {
        check_key(key)?;
        let Some(disk) = &self.disk else { return self.copy_in(key, value, terms) };
        let outcome = write_through(&**disk, key, value, &terms, |it| self.copy_in(key, value, it));
        outcome.map(|(is_stored, _)| is_stored)
    }

    fn copy_in(&self, key: &[u8], value: &[u8], terms: Terms<'_>) -> Result<bool> {
        let mut block = self.alloc_value(key, value.len(), terms.spared)?;
        block[..value.len()].copy_from_slice(value);
        let is_stored = self.enter(key, &block, value.len(), terms)?;
        if is_stored {
            block.disown();
        }
        Ok(is_stored)
    }

    /// A block of at least `len` bytes, which are about to be written and to become a key's value.
    #[inline]
    pub(super) fn alloc_value(
        &self,
        key: &[u8],
        len: usize,
        spared: Option<&[u8]>,
    ) -> Result<Block> {
        let together = Entry::block_len(len, key.len());
        let shape = self.shape(if together <= SMALL { together } else { len }, LINE)?;
        let key_block = (together > shape.capacity()).then(|| self.key_shape(key));
        let block = self
            .alloc_for(shape, &Purpose { key: Some(key), key_block, spared, at_or_below: None })?;
        fault_around(&block[..len]);
        Ok(block)
    }

    /// Makes a block the value of a key, and says whether it did.
    pub(super) fn publish_block(
        &self,
        key: &[u8],
        block: Block,
        terms: Terms<'_>,
    ) -> Result<bool, Rejected<Block>> {
        let enter = |terms: Terms<'_>| self.enter(key, &block, block.len(), terms);
        let outcome = check_key(key).and_then(|()| match &self.disk {
            None => enter(terms).map(|is_stored| (is_stored, is_stored)),
            Some(disk) => {
                self.place_of(&block)?;
                write_through(&**disk, key, &block, &terms, enter)
            }
        });
        match outcome {
            Ok((is_stored, is_in_memory)) => {
                is_in_memory.then(|| block.disown());
                Ok(is_stored)
            }
            Err(error) => Err(Rejected::new(error, block)),
        }
    }

    /// The owner and the place of a block that this client may publish.
    pub(super) fn place_of<'b>(&self, block: &'b Block) -> Result<(Client<'b>, Spot<'b>)> {
        if !std::ptr::eq(block.member(), self.member()) {
            return Err(Error::invalid(
                "cannot publish the block: it came from another arena, or from another opening of \
                 this one. Allocate it here, or export it and claim it here.",
            ));
        }
        block.owned()
    }

    /// The block of a key that is apart from its value. Evicting a key evicts its value too, so in
    /// an arena that evicts, the keys' slabs are kept away from the values.
    fn key_shape(&self, key: &[u8]) -> Shape {
        let mut shape = Shape::new(Entry::block_len(0, key.len()), LINE);
        shape.from_end = self.geometry().has(flag::EVICT);
        shape
    }

    /// Makes the first `len` bytes of a block a key's value. After `Ok(true)` the block is the
    /// arena's.
    pub(super) fn enter(
        &self,
        key: &[u8],
        block: &Block,
        len: usize,
        terms: Terms<'_>,
    ) -> Result<bool> {
        let (client, spot) = self.place_of(block)?;
        let together = Entry::block_len(len, key.len());
        let purpose = Purpose { key: Some(key), spared: terms.spared, ..Purpose::default() };
        let apart = || self.alloc_for(self.key_shape(key), &purpose);
        let apart = (together > spot.capacity).then(apart).transpose()?;
        let end = apart.as_ref().map_or(spot.offset + together, |own| own.offset() + own.len());
        let value = spot.offset..spot.offset + len;
        // SAFETY: the entry goes into spare room of `block`, or into a block of its own.
        let entry = unsafe { Entry::write(client.segment, end, key, value, apart.is_some()) }?;
        terms.preview.map(|preview| preview(&entry)).transpose()?;

        let mut page: Option<Block> = None;
        let patience = if terms.is_current.is_some() { Patience::Brief } else { Patience::Full };
        loop {
            let writer = client.lock_keys(patience)?;
            if terms.is_current.is_some_and(|is_current| !is_current()) {
                return Ok(false);
            }
            match (writer.insert(&entry, terms.replace)?, page.take()) {
                (outcome @ (Insertion::Done | Insertion::Crowded), _) => {
                    apart.into_iter().for_each(Block::disown);
                    if matches!(outcome, Insertion::Crowded) {
                        after_change(split_early(client, &writer, key));
                    }
                    after_change(writer.tidy());
                    return Ok(true);
                }
                (Insertion::Present, _) => return Ok(false),
                (Insertion::NeedsPage, Some(page)) => {
                    writer.split(key, page.offset())?;
                    page.disown();
                }
                (Insertion::NeedsPage, None) => {
                    // Finding room may need this lock.
                    drop(writer);
                    let ((shape, home), purpose) =
                        (table(client), Purpose { key: None, ..purpose });
                    page = Some(self.allocate(shape, Some(home), &purpose)?);
                }
            }
        }
    }
}

/// Writes a value to the disk, and then lets `keep` store it in memory if the disk admits it there.
/// Says whether the value was stored, and whether memory has it.
fn write_through(
    disk: &dyn Backing,
    key: &[u8],
    value: &[u8],
    terms: &Terms<'_>,
    keep: impl FnOnce(Terms<'_>) -> Result<bool>,
) -> Result<(bool, bool)> {
    let receipt = match disk.write(key, value, terms.replace, terms.spared)? {
        Written::Present => return Ok((false, false)),
        Written::OnDisk => return Ok((true, false)),
        Written::Admitted(receipt) => receipt,
    };
    let is_current = || disk.is_current(&receipt);
    Ok((true, is_kept(keep(Terms { is_current: Some(&is_current), ..Terms::default() }))))
}

/// Takes the outcome of copying a disk's value to memory, which may fail and lose nothing.
pub(super) fn is_kept(outcome: Result<bool>) -> bool {
    outcome.unwrap_or_else(|error| {
        if !matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::TimedOut) {
            say!(Error, "cannot keep a value of the disk in memory: {error}");
        }
        false
    })
}

/// Reads a few of `bytes` before they are written. Each process faults on its first use of each page,
/// and the kernel then maps the 64 KiB around a page that is read, but not around one that is written.
fn fault_around(bytes: &[u8]) {
    bytes.iter().step_by(64 << 10).chain(bytes.last()).for_each(|&byte| _ = black_box(byte));
}

/// A page for the index. It comes from the end of the arena, because it cannot be evicted.
fn table(client: Client<'_>) -> (Shape, Home) {
    let mut shape = Shape::new(PAGE, LINE);
    shape.from_end = true;
    (shape, Home::only(client.geometry.sub_pools - 1))
}

/// Splits the table of `key` if a page is free.
#[cold]
fn split_early(client: Client<'_>, writer: &LockedKeys<'_>, key: &[u8]) -> Result<()> {
    let (shape, home) = table(client);
    client.take_free(shape, &home)?.map_or(Ok(()), |offset| writer.split(key, offset))
}

/// Takes the outcome of upkeep after a change. The change has been made, so an error is only logged.
pub(super) fn after_change(outcome: Result<()>) {
    if let Err(error) = outcome {
        say!(Error, "cannot tidy the keys: {error}");
    }
}
