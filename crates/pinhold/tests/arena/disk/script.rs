//! Reads any bytes as a script that fills a disk, damages its files and opens it. The fuzzer shares
//! this file.

use std::fs;
use std::path::Path;

use pinhold::{Arena, ErrorKind};
use twox_hash::XxHash3_64;

/// Runs a script in an empty folder.
pub fn run(folder: &Path, script: &[u8]) {
    let mut bytes = script.iter().map(|&byte| usize::from(byte));
    let mut next = || bytes.next().unwrap_or(0);
    let builder = Arena::anonymous().size(1 << 20).disk(folder, 1 << 20);
    let value = |key: u8, len: usize| vec![key ^ len as u8; len];
    let arena = builder.create().unwrap();
    for _ in 0..next() % 12 {
        match (next() % 8, next() as u8 % 6) {
            (0, _) => arena.flush().unwrap(),
            (1, key) => drop(arena.remove_key([key]).unwrap()),
            (shift, key) => arena.put([key], value(key, next() << shift)).unwrap(),
        }
    }
    arena.flush().unwrap();
    drop(arena);

    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    let mut is_forged = false;
    for _ in 0..next() % 8 {
        let path = &paths[next() % paths.len()];
        let mut file = fs::read(path).unwrap();
        let len = file.len();
        let [at, other] = [(); 2].map(|()| (next() << 8 | next()) % (len + 1));
        match next() % 6 {
            0 => file.truncate(at),
            1 => file.resize(len + other, next() as u8),
            2 => file[at.min(other)..at.max(other)].fill(next() as u8),
            3 => file.copy_within(at.max(other) / 8 * 8.., at.min(other) / 8 * 8),
            4 => file.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1),
            _ => is_forged |= forge(path, &mut file, at, 8 + next() % 40, next() as u8).is_some(),
        }
        fs::write(path, file).unwrap();
    }

    for _ in 0..2 {
        // A forged length can make the files seem too long for the disk.
        let arena = match builder.create() {
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            arena => arena.unwrap(),
        };
        assert!(arena.check().err().is_none_or(|error| error.kind() == ErrorKind::Corrupt));
        for key in arena.keys().map(Result::unwrap) {
            let Some(view) = arena.get(&key).unwrap() else { continue };
            assert!(key.len() != 1 || *view == value(key[0], view.len()));
        }
        arena.compact().unwrap();
        // A forged entry may disagree with a record that is whole, which no get notices.
        assert!(arena.check().is_ok() || is_forged);
    }
}

/// Changes a byte of the first head from `at` on, and makes the head's sum right again.
fn forge(path: &Path, file: &mut [u8], at: usize, place: usize, byte: u8) -> Option<()> {
    let salt = u64::from_str_radix(path.file_stem()?.to_str()?.split_once('-')?.1, 16).ok()?;
    let is_head = |start: &usize| matches!(file.get(start + 46..start + 48), Some(b"pV" | b"pN"));
    let start = (at / 8 * 8..file.len()).step_by(8).find(is_head)?;
    let head = &mut file[start..];
    head[place] = byte;
    let end = 48 + usize::from(u16::from_le_bytes([head[44], head[45]]));
    let sum = XxHash3_64::oneshot_with_seed(salt, head.get(8..end)?);
    head[..8].copy_from_slice(&sum.to_le_bytes());
    Some(())
}
