//! An entry: a key, then a trailer that ends a line. That line's number is the entry's name.
//!
//! The entry lies behind the value if the value's block has room, and else in a block of its own.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::arena::format::{BlockState, Kind, LINE, Trailer};
use crate::arena::shared::{Segment, damaged};
use crate::{Error, Result};

pub(crate) const MAX_KEY_LEN: usize = 4096;
const KEY_BITS: u32 = 16;
/// Added to the value's offset if the entry has a block of its own.
const APART: usize = 1;

#[inline]
pub(crate) fn check_key(key: &[u8]) -> Result<()> {
    #[cold]
    fn too_long(len: usize) -> Error {
        Error::invalid(format!(
            "cannot use a key of {len} bytes: a key has at most {MAX_KEY_LEN}. Use a hash of it."
        ))
    }
    if key.len() <= MAX_KEY_LEN { Ok(()) } else { Err(too_long(key.len())) }
}

/// An entry whose key and value lie inside the arena. It is valid only while a hazard protects it,
/// or while the keys are locked.
pub(crate) struct Entry<'a> {
    pub(crate) line: u64,
    pub(crate) trailer: &'a Trailer,
    pub(crate) key: &'a [u8],
    pub(crate) value: Range<usize>,
}

impl<'a> Entry<'a> {
    /// The bytes of a block that ends with an entry and has `value_len` bytes before it.
    pub(crate) fn block_len(value_len: usize, key_len: usize) -> usize {
        (value_len + key_len + size_of::<Trailer>()).next_multiple_of(LINE)
    }

    #[inline(always)]
    pub(crate) fn at(segment: &'a Segment, line: u64) -> Result<Self> {
        let key_end = key_end(line);
        let trailer: &Trailer = &segment.in_payload(key_end, 1)?[0];
        let (start, lens) = (trailer.value.get() as usize & !APART, trailer.lens.get() as usize);
        let (len, key_len) = (lens >> KEY_BITS, lens % (1 << KEY_BITS));
        if key_len > MAX_KEY_LEN || !segment.geometry.admits(start, len) {
            return Err(damaged());
        }
        // SAFETY: more than a key's length of metadata lies before the payload, so this is inside
        // the mapping, and a key is not written while its entry can be reached.
        let key =
            unsafe { std::slice::from_raw_parts(segment.address(key_end - key_len), key_len) };
        Ok(Self { line, trailer, key, value: start..start + len })
    }

    /// Writes an entry that ends at the offset `end`.
    ///
    /// # Safety
    ///
    /// The caller owns the `block_len(0, key.len())` bytes before `end`, but for any that are the
    /// value's, and `end` is a multiple of a line. The key is no longer than the limit.
    pub(crate) unsafe fn write(
        segment: &'a Segment,
        end: usize,
        key: &[u8],
        value: Range<usize>,
        is_apart: bool,
    ) -> Result<Self> {
        let key_end = end - size_of::<Trailer>();
        let trailer: &Trailer = &segment.in_payload(key_end, 1)?[0];
        // SAFETY: the caller owns the bytes before the trailer.
        unsafe { segment.address(key_end - key.len()).copy_from(key.as_ptr(), key.len()) };
        trailer.value.set((value.start | if is_apart { APART } else { 0 }) as u64);
        trailer.lens.set((value.len() << KEY_BITS | key.len()) as u64);
        trailer.next.set(0);
        Self::at(segment, (end / LINE - 1) as u64)
    }

    /// The state of the entry's blocks.
    pub(crate) fn state(&self) -> BlockState {
        Kind::Keyed.with(self.line)
    }

    /// The offsets of its blocks: the value's, then the key's if that has its own.
    pub(crate) fn blocks(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let end = (self.line as usize + 1) * LINE;
        let is_apart = self.trailer.value.get() as usize & APART != 0;
        let own = is_apart.then(|| end - Self::block_len(0, self.key.len()));
        [self.value.start].into_iter().chain(own)
    }

    /// Roughly how many bytes freeing the entry gains.
    pub(crate) fn size(&self) -> usize {
        Self::block_len(self.value.len(), self.key.len())
    }
}

/// What may be read of an entry that nothing protects. It may be freed meanwhile, or may never have
/// been one, so all of this is a hint.
pub(crate) struct Glimpse<'a> {
    segment: &'a Segment,
    trailer: &'a Trailer,
    key_end: usize,
}

impl<'a> Glimpse<'a> {
    pub(super) fn at(segment: &'a Segment, line: u64) -> Option<Self> {
        let key_end = key_end(line);
        Some(Self { segment, trailer: &segment.in_payload(key_end, 1).ok()?[0], key_end })
    }

    /// The clock at the last use.
    pub(super) fn used(&self) -> u64 {
        self.trailer.used.get()
    }

    pub(super) fn value(&self) -> Range<usize> {
        let start = self.trailer.value.get() as usize & !APART;
        start..start.saturating_add(self.trailer.lens.get() as usize >> KEY_BITS)
    }

    fn key(&self) -> Option<&[AtomicU8]> {
        let len = self.trailer.lens.get() as usize % (1 << KEY_BITS);
        self.segment.in_payload(self.key_end.wrapping_sub(len), len).ok()
    }

    /// Says whether the key lies inside the arena.
    pub(super) fn copy_key(&self, to: &mut Vec<u8>) -> bool {
        to.clear();
        // Acquire: the caller's next look at the entry's slot comes after these.
        self.key().map(|key| to.extend(key.iter().map(|byte| byte.load(Acquire)))).is_some()
    }

    pub(super) fn key_starts_with(&self, prefix: &[u8]) -> bool {
        let start = self.key().and_then(|key| key.get(..prefix.len()));
        // Relaxed: the bytes of a real entry were published with its state.
        start.is_some_and(|start| start.iter().zip(prefix).all(|(a, b)| a.load(Relaxed) == *b))
    }
}

/// The offset of the trailer on a line, where the key ends.
#[inline(always)]
fn key_end(line: u64) -> usize {
    (line as usize).saturating_add(1).saturating_mul(LINE) - size_of::<Trailer>()
}
