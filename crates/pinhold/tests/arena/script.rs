//! Reads any bytes as a script that damages the fixture and uses it. The fuzzer shares this file.

#[path = "../../src/arena/format/hash.rs"]
mod format;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::Duration;

use pinhold::{Arena, Block, ErrorKind, Handle, Result, View};

const SIZE: usize = 1 << 20;
const SETTINGS: usize = 16;
/// The word of each sub-pool that calls for a sweep.
const LITTERED: [usize; 2] = [1026, 1538];
const HANDLES: [&str; 3] = ["small export", "large export", "frozen"];

/// The fixture. Its file has the runs of bytes that are not zero, each after its offset and its
/// length as 32-bit little-endian numbers.
pub static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (mut image, mut rest) = (vec![0; SIZE], &include_bytes!("format-1.runs")[..]);
    while let Some((head, tail)) = rest.split_first_chunk::<8>() {
        let (offset, len) = (u64::from_le_bytes(*head) as u32, u64::from_le_bytes(*head) >> 32);
        let run;
        (run, rest) = tail.split_at(len as usize);
        image[offset as usize..][..run.len()].copy_from_slice(run);
    }
    image
});

/// The words past the settings that are in use or follow one that is, and those of the header.
static PLACES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let is_set = |place: usize| IMAGE.as_chunks().0[place] != [0; 8];
    (SETTINGS..SIZE / 8).filter(|&place| place < 96 || is_set(place) || is_set(place - 1)).collect()
});

pub fn handle_at(arena: &Arena, key: &str) -> Option<Handle> {
    Some(Handle::from_bytes(arena.get(key).ok()??[..].try_into().ok()?))
}

fn read(file: &File, place: usize) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, place as u64 * 8).unwrap();
    u64::from_ne_bytes(bytes)
}

fn write(file: &File, place: usize, word: u64) {
    file.write_all_at(&word.to_ne_bytes(), place as u64 * 8).unwrap();
}

/// Changes a word of the settings, and makes their sum right again.
pub fn set_setting(file: &File, place: usize, word: u64) {
    write(file, place, word);
    let mut summed = [0; (SETTINGS - 1) * 8];
    file.read_exact_at(&mut summed, 0).unwrap();
    write(file, SETTINGS - 1, format::hash(0, &summed));
}

/// What is left of a script. Zeroes follow its end.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn number(&mut self, len: usize) -> usize {
        let bytes;
        (bytes, self.0) = self.0.split_at(len.min(self.0.len()));
        bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.number(bound.ilog2() as usize / 8 + 1) % bound
    }

    fn len(&mut self) -> usize {
        self.number(1) << self.below(13)
    }

    fn key(&mut self) -> String {
        let named = ["k", "across", "", &"long".repeat(1000)].map(String::from);
        let number = self.below(700);
        named.get(number).cloned().unwrap_or_else(|| format!("sample/{number}"))
    }

    fn place(&mut self) -> usize {
        let tables = PLACES.partition_point(|&place| place < SIZE / 8 / 16);
        match [80, tables, PLACES.len(), 0][self.below(4)] {
            0 => SETTINGS + self.below(SIZE / 8 / 8),
            among => PLACES[self.below(among)],
        }
    }

    fn word(&mut self, file: &File, old: u64) -> u64 {
        match self.below(7) {
            0 => [0, 1, u64::MAX, u64::MAX >> 1, u32::MAX.into()][self.below(5)],
            1 => self.number(8) as u64,
            2 => old ^ 1 << self.below(64),
            3 => old.wrapping_add_signed((self.number(1) as i8).into()),
            4 => (self.number(1) << 32 | self.number(1)) as u64,
            5 => (self.below(10) << 60 | self.number(2)) as u64,
            _ => read(file, self.place()),
        }
    }

    fn damage(&mut self, file: &File) {
        let place = self.place();
        write(file, place, self.word(file, read(file, place)));
    }
}

struct User {
    arena: Arena,
    blocks: Vec<Block>,
    views: Vec<View>,
}

impl User {
    /// Reads both ends of the given bytes, which must lie among the arena's blocks.
    fn touch<T: AsRef<[u8]>>(&self, given: T) -> T {
        let (bytes, payload) = (given.as_ref(), self.arena.size() - self.arena.capacity());
        for byte in bytes.first().into_iter().chain(bytes.last()) {
            assert!(self.arena.offset_of(byte).is_some_and(|offset| offset >= payload));
            std::hint::black_box(*byte);
        }
        given
    }

    fn step(&mut self, script: &mut Script<'_>) -> Result<()> {
        let arena = &self.arena;
        let block = |blocks: &mut Vec<_>, len| blocks.pop().map_or_else(|| arena.alloc(len), Ok);
        match script.below(16) {
            0 => self.blocks.push(self.touch(arena.alloc(script.len())?)),
            1 => {
                let request = arena.request(script.len()).align(1 << script.below(20));
                self.blocks.push(self.touch(request.client_id(script.number(1) as u64).alloc()?));
            }
            2 => block(&mut self.blocks, script.len())?.fill(script.number(1) as u8),
            3 => {
                let block = arena.claim(block(&mut self.blocks, script.len())?.export())?;
                self.blocks.push(self.touch(block));
            }
            4 => {
                let first = block(&mut self.blocks, script.len())?.freeze()?;
                self.views.push(self.touch(arena.view(first.handle().unwrap())?));
            }
            5 => arena.publish(script.key(), block(&mut self.blocks, script.len())?)?,
            6 => arena.put(script.key(), vec![1; script.len()])?,
            7 => (0..script.number(1)).try_for_each(|key| arena.put([key as u8], "many"))?,
            8 => {
                let view = arena.get(script.key())?.map(|view| self.touch(view));
                self.views.extend(view);
            }
            9 => _ = arena.remove_key(script.key())?,
            10 => drop(self.views.pop()),
            11 => _ = (arena.stats()?, arena.key_count()?),
            12 => arena.keys().try_for_each(|key| key.map(drop))?,
            13 => arena.reclaim()?,
            14 => arena.clear()?,
            _ => {
                let handle = handle_at(arena, HANDLES[script.below(3)]);
                self.views.extend(handle.and_then(|it| Some(self.touch(arena.view(it).ok()?))));
                self.blocks.extend(handle.and_then(|it| Some(self.touch(arena.claim(it).ok()?))));
            }
        }
        Ok(())
    }
}

/// Damage can give a lock to a living client, which no check can tell from a stopped lock holder.
fn is_stuck(error: &pinhold::Error) -> bool {
    error.kind() == ErrorKind::TimedOut
}

/// Runs a script on a new copy of the fixture in `file`, and says whether `check` found damage.
///
/// Any step may fail. But if `check` found no damage, no step may meet damage, and all space must
/// come back.
pub fn run(file: &File, script: &[u8]) -> bool {
    let script = &mut Script(script);
    file.write_all_at(&IMAGE, 0).unwrap();
    // The script chooses whether the arena evicts. The claim timeout and the quarantine are zero.
    set_setting(file, 3, script.below(2) as u64);
    (11..13).for_each(|place| set_setting(file, place, 0));
    let mut is_trusted = true;
    if script.below(8) == 1 {
        let place = script.below(SETTINGS - 1);
        set_setting(file, place, script.word(file, read(file, place)));
        is_trusted = false;
    }
    (0..script.below(6)).for_each(|_| script.damage(file));

    let builder = Arena::anonymous().lock_timeout(Duration::from_millis(1));
    let Ok(arena) = builder.open_fd(file) else { return true };
    let is_checked = script.below(4) != 1;
    let is_damaged = is_checked && arena.check().is_err();
    is_trusted &= is_checked && !is_damaged;
    let mut user = User { arena, blocks: Vec::new(), views: Vec::new() };
    while !script.0.is_empty() {
        if script.below(32) == 1 {
            script.damage(file);
            is_trusted = false;
        } else if let Err(error) = user.step(script) {
            is_trusted &= !is_stuck(&error);
            assert!(!is_trusted || error.kind() == ErrorKind::Exhausted, "{error}");
        }
    }
    // Damage may have invented hazard pointers of this client, which end when the client does. It
    // may also have invented garbage, which waits for the next sweep.
    drop(user);
    LITTERED.into_iter().for_each(|place| write(file, place, 1));
    let arena = match builder.open_fd(file) {
        Err(_) if !is_trusted => return is_damaged,
        arena => arena.unwrap(),
    };
    let all = || arena.alloc(arena.capacity()).map(drop);
    for outcome in [arena.check(), arena.clear(), all(), arena.check()] {
        is_trusted &= !outcome.as_ref().is_err_and(is_stuck);
        assert!(!is_trusted || outcome.is_ok(), "{outcome:?}: {:?}", arena.stats());
    }
    is_damaged
}
