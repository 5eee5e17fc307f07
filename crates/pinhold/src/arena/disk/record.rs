//! Disk format 1: a record, and its entry in a summary. Nothing here may change without a new format.
//!
//! A record is a head, a key and a value, padded to a line. Its entry is a copy of the head and the key.

use twox_hash::XxHash3_64;

pub(super) const HEAD_LEN: usize = 48;
/// Records start on multiples of this.
pub(super) const RECORD_ALIGN: usize = 64;
/// Entries start on multiples of this.
pub(super) const ENTRY_ALIGN: usize = 8;
/// The bits that number the line at which a record starts.
pub(super) const LINE_BITS: u32 = 22;
/// No record starts at or beyond this offset of a segment.
pub(super) const MAX_SEGMENT_LEN: usize = RECORD_ALIGN << LINE_BITS;
pub(super) const LONGEST_KEY: usize = 4096;
const LONGEST_VALUE: u64 = 1 << 43;

const VALUE: [u8; 2] = *b"pV";
const NOTE: [u8; 2] = *b"pN";

/// What names a segment's two files. Each segment has a higher number than all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentId {
    pub(super) number: u64,
    /// A random number that seeds the sums of its heads, so that no other bytes pass for one.
    pub(super) salt: u64,
}

/// Where a record is: its segment's number, then its line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RecordAddress(u64);

impl RecordAddress {
    pub(super) fn new(segment: u64, offset: usize) -> Self {
        Self(segment << LINE_BITS | (offset / RECORD_ALIGN) as u64)
    }

    pub(super) fn segment(self) -> u64 {
        self.0 >> LINE_BITS
    }
}

/// The earlier values that a record makes dead.
pub(super) type Kills = [Option<RecordAddress>; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RecordHead<'k> {
    /// Where the record starts in its segment.
    pub(super) offset: usize,
    /// A *note* has no key and no value, and only kills.
    pub(super) key: Option<&'k [u8]>,
    pub(super) value_len: usize,
    pub(super) value_sum: u64,
    pub(super) kills: Kills,
}

pub(super) fn sum_of(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

pub(super) fn record_len(key_len: usize, value_len: usize) -> usize {
    (HEAD_LEN + key_len + value_len).next_multiple_of(RECORD_ALIGN)
}

fn entry_len(key_len: usize) -> usize {
    (HEAD_LEN + key_len).next_multiple_of(ENTRY_ALIGN)
}

/// The bytes of a record and of its entry.
pub(super) fn charge_of(key_len: usize, value_len: usize) -> usize {
    record_len(key_len, value_len) + entry_len(key_len)
}

impl<'k> RecordHead<'k> {
    pub(super) fn note(kills: Kills) -> Self {
        Self { offset: 0, key: None, value_len: 0, value_sum: sum_of(&[]), kills }
    }

    pub(super) fn key_len(&self) -> usize {
        self.key.map_or(0, <[u8]>::len)
    }

    pub(super) fn value_start(&self) -> usize {
        self.offset + HEAD_LEN + self.key_len()
    }

    /// Where the next record starts.
    pub(super) fn end(&self) -> usize {
        self.offset + record_len(self.key_len(), self.value_len)
    }

    pub(super) fn entry_len(&self) -> usize {
        entry_len(self.key_len())
    }

    pub(super) fn charge(&self) -> usize {
        charge_of(self.key_len(), self.value_len)
    }

    /// The head and the key.
    pub(super) fn to_bytes(self, segment: SegmentId) -> Vec<u8> {
        let [first, second] = self.kills.map(|kill| kill.map_or(0, |address| address.0));
        let mut bytes = Vec::with_capacity(self.entry_len());
        for word in [0, self.value_sum, self.value_len as u64, first, second] {
            bytes.extend(word.to_le_bytes());
        }
        bytes.extend(((self.offset / RECORD_ALIGN) as u32).to_le_bytes());
        bytes.extend((self.key_len() as u16).to_le_bytes());
        bytes.extend(if self.key.is_some() { VALUE } else { NOTE });
        bytes.extend(self.key.unwrap_or_default());
        let sum = XxHash3_64::oneshot_with_seed(segment.salt, &bytes[8..]);
        bytes[..8].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    /// The head that `bytes` start with, if it is whole and belongs to this segment.
    pub(super) fn read(bytes: &'k [u8], segment: SegmentId) -> Option<Self> {
        Self::read_unsummed(bytes).filter(|head| {
            let summed = &bytes[8..HEAD_LEN + head.key_len()];
            XxHash3_64::oneshot_with_seed(segment.salt, summed).to_le_bytes() == bytes[..8]
        })
    }

    /// The same for bytes whose sum has been checked.
    pub(super) fn read_unsummed(bytes: &'k [u8]) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk::<HEAD_LEN>()?;
        let word = |index: usize| u64::from_le_bytes(head.as_chunks().0[index]);
        let (line, key_len) = (word(5) as u32 as usize, (word(5) >> 32) as u16 as usize);
        let key = match *head.last_chunk()? {
            VALUE if key_len <= LONGEST_KEY && word(2) <= LONGEST_VALUE => {
                Some(rest.get(..key_len)?)
            }
            NOTE if key_len == 0 && word(2) == 0 => None,
            _ => return None,
        };
        (line >> LINE_BITS == 0).then(|| Self {
            offset: line * RECORD_ALIGN,
            key,
            value_len: word(2) as usize,
            value_sum: word(1),
            kills: [3, 4].map(|index| (word(index) != 0).then(|| RecordAddress(word(index)))),
        })
    }
}
