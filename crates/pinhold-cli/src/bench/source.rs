//! The bytes to send: a file that is read once from start to end, or generated data.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};

use crate::streams;

/// How much of a file's start is kept, to be sent again and again once the file has ended.
const HEAD: usize = 1 << 20;

pub(super) enum Source {
    /// Holds the generator's state.
    Generated(u64),
    File(Input),
}

pub(super) struct Input {
    pub(super) path: PathBuf,
    /// The file's length, if it is a regular file that states one.
    pub(super) len: Option<u64>,
    /// How many of the file's bytes have been handed out.
    pub(super) streamed: u64,
    pub(super) ended: bool,
    file: File,
    deadline: Option<Instant>,
    head: Vec<u8>,
    /// Where in `head` the next repeated byte comes from.
    replay_at: usize,
}

impl Source {
    /// A pipe is waited for until `deadline` at most.
    pub(super) fn open(path: Option<&Path>, deadline: Option<Instant>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::Generated(1)) };
        // Without `O_NONBLOCK`, opening a named pipe waits for its writer with no limit.
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let opened = match path == "-" {
            true => streams::input(),
            false => File::options().read(true).custom_flags(flags).open(path),
        };
        let (metadata, file) = opened
            .and_then(|file| Ok((file.metadata()?, file)))
            .with_context(|| format!("cannot open {path:?}"))?;
        if metadata.is_dir() {
            bail!("cannot read {path:?}: it is a folder. Name a file, or none for generated data.");
        }
        // The standard input may have been read in part.
        let left = metadata.len().saturating_sub((&file).stream_position().unwrap_or(0));
        let len = Some(left).filter(|&len| metadata.is_file() && len > 0);
        let (path, head) = (path.to_owned(), Vec::new());
        Ok(Self::File(Input {
            path,
            len,
            streamed: 0,
            ended: false,
            file,
            deadline,
            head,
            replay_at: 0,
        }))
    }

    pub(super) fn input(&self) -> Option<&Input> {
        match self {
            Self::Generated(_) => None,
            Self::File(input) => Some(input),
        }
    }

    /// Fills `window` with the next bytes.
    pub(super) fn fill(&mut self, window: &mut [u8]) -> Result<()> {
        match self {
            Self::File(input) => input.fill(window)?,
            Self::Generated(state) => {
                for word in window.chunks_mut(8) {
                    // Marsaglia's xorshift, which repeats no word.
                    *state ^= *state << 13;
                    *state ^= *state >> 7;
                    *state ^= *state << 17;
                    word.copy_from_slice(&state.to_le_bytes()[..word.len()]);
                }
            }
        }
        Ok(())
    }
}

impl Input {
    fn fill(&mut self, window: &mut [u8]) -> Result<()> {
        let read = self.read(window).with_context(|| format!("cannot read {:?}", self.path))?;
        let (fresh, mut rest) = window.split_at_mut(read);
        self.streamed += read as u64;
        self.head.extend_from_slice(&fresh[..read.min(HEAD - self.head.len())]);
        if self.head.is_empty() {
            let why =
                if self.ended { "it is empty" } else { "it gave no bytes within the time limit" };
            bail!(
                "cannot stream {:?}: {why}. Name another file, or none for generated data.",
                self.path
            );
        }
        // A tiny file would otherwise be repeated a few bytes at a time.
        while self.ended && self.head.len() <= HEAD / 2 {
            self.head.extend_from_within(..);
        }
        while !rest.is_empty() {
            let count = (&self.head[self.replay_at..]).read(rest)?;
            self.replay_at = (self.replay_at + count) % self.head.len();
            rest = &mut rest[count..];
        }
        Ok(())
    }

    /// Reads until `window` is full, the file ends, or a wait for it reaches the deadline.
    fn read(&mut self, window: &mut [u8]) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let mut filled = 0;
        while filled < window.len() && !self.ended {
            match self
                .ready()
                .and_then(|ready| ready.then(|| self.file.read(&mut window[filled..])).transpose())
            {
                Ok(None) => break,
                Ok(Some(0)) => self.ended = true,
                Ok(Some(count)) => filled += count,
                Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    /// Waits for something to read. A named pipe that no writer has opened yet would read as empty.
    fn ready(&self) -> io::Result<bool> {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map_or(-1, |left| left.as_millis().try_into().unwrap_or(i32::MAX));
        let mut wanted =
            libc::pollfd { fd: self.file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `wanted` is one valid entry.
        match unsafe { libc::poll(&mut wanted, 1, timeout) } {
            ..0 => Err(io::Error::last_os_error()),
            count => Ok(count > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn gives_the_whole_file_in_order_and_then_its_start_again() {
        for len in [1, 1000, HEAD + 5] {
            let mut bytes = vec![0; len];
            Source::Generated(1).fill(&mut bytes).unwrap();
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(&bytes).unwrap();
            let (mut source, mut seen) =
                (Source::open(Some(file.path()), None).unwrap(), vec![0; 3 * HEAD]);
            seen.chunks_mut(777).for_each(|window| source.fill(window).unwrap());
            let expected = bytes.iter().chain(bytes.iter().take(HEAD).cycle());
            assert!(seen.iter().eq(expected.take(seen.len())), "{len}");
            let input = source.input().unwrap();
            assert_eq!((input.streamed, input.ended), (len as u64, true));
        }
    }
}
