//! Work requests between two queue pairs.

mod abi;
mod library;
mod port;
mod queue_pair;

use std::ptr::NonNull;
use std::{fmt, io};

use pinhold::registrar::{Verbs, VerbsKey};
use pinhold::{Access, Registrar};

use crate::transfer::{Loopback, pieces, whole};
pub use port::Address;
use queue_pair::wait_for;
pub use queue_pair::{Completion, Local, QueuePair, Remote};

/// The loopback for [`Verbs`]: sends and receives between two queue pairs. It also plays a peer
/// that reads and writes with a remote key.
///
/// The far end is a buffer that it registers directly, outside any domain's budget.
pub struct VerbsLoopback {
    verbs: Verbs,
    /// The near end and the far one. A failure breaks them, and the next call makes new ones.
    ends: Option<(QueuePair, QueuePair)>,
    far: Vec<u8>,
    /// The key of `far`, which is `None` only in `drop`.
    far_key: Option<VerbsKey>,
}

impl VerbsLoopback {
    /// A loopback in the protection domain of `verbs`, which moves 64 KiB at a time.
    pub fn new(verbs: &Verbs) -> io::Result<Self> {
        Self::with_message_len(verbs, 64 << 10)
    }

    /// As [`VerbsLoopback::new`], but moves up to `len` bytes at a time, and pins that many.
    pub fn with_message_len(verbs: &Verbs, len: usize) -> io::Result<Self> {
        let (ends, mut far) = (Some(QueuePair::pair(verbs)?), vec![0; len.max(1)]);
        let start = NonNull::new(far.as_mut_ptr()).expect("a vector's pointer is not null");
        // SAFETY: `far` never grows, and outlives the key.
        let far_key = Some(unsafe { verbs.register(start, far.len(), Access::LOCAL_WRITE) }?);
        Ok(Self { verbs: verbs.clone(), ends, far, far_key })
    }

    /// The `len` bytes that a peer gets with an RDMA read.
    pub fn read_as_peer(&mut self, start: *const u8, len: usize, rkey: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        for (offset, len) in pieces(len, self.far.len()) {
            let from = Remote::new((start.addr() + offset) as u64, rkey);
            self.exchange(len, |_, peer, far| {
                // SAFETY: `exchange` lends the far buffer until the request is over.
                unsafe { peer.read(0, far, from) }?;
                peer.wait().map(drop)
            })?;
            bytes.extend_from_slice(&self.far[..len]);
        }
        Ok(bytes)
    }

    /// Makes a peer put `bytes` at `start` with an RDMA write.
    pub fn write_as_peer(&mut self, start: *mut u8, rkey: u32, bytes: &[u8]) -> io::Result<()> {
        for (offset, len) in pieces(bytes.len(), self.far.len()) {
            self.far[..len].copy_from_slice(&bytes[offset..][..len]);
            self.exchange(len, |_, peer, far| {
                peer.write(0, far, Remote::new((start.addr() + offset) as u64, rkey))?;
                peer.wait().map(drop)
            })?;
        }
        Ok(())
    }

    /// Runs `work` on the near end, the far end and `len` bytes of the far buffer. If it fails,
    /// both ends are destroyed, so that no request outlives the call.
    fn exchange(
        &mut self,
        len: usize,
        work: impl FnOnce(&mut QueuePair, &mut QueuePair, Local) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut ends = self.ends.take().map_or_else(|| QueuePair::pair(&self.verbs), Ok)?;
        let key = self.far_key.as_ref().expect("it is there until `drop`");
        work(&mut ends.0, &mut ends.1, Local::new(self.far.as_mut_ptr(), len, key))?;
        self.ends = Some(ends);
        Ok(())
    }
}

/// Sends one message of `len` bytes, and waits at both ends.
///
/// # Safety
///
/// The device may write `into` until this succeeds or `receiver` is dropped.
unsafe fn deliver(
    (sender, from): (&mut QueuePair, Local),
    (receiver, into): (&mut QueuePair, Local),
    len: usize,
) -> io::Result<()> {
    // SAFETY: the caller lets the device write `into`.
    unsafe { receiver.receive(0, into) }?;
    sender.send(0, from)?;
    // Either end may be the only one to hear of a failure.
    let (mut sent, mut received) = (None, None);
    let (_, arrived) = wait_for(|| {
        received = received.map_or_else(|| receiver.poll(), |done| Ok(Some(done)))?;
        sent = sent.map_or_else(|| sender.poll(), |done| Ok(Some(done)))?;
        Ok(sent.zip(received))
    })?;
    whole(Ok(arrived.len), len)
}

impl Loopback for VerbsLoopback {
    type Key = VerbsKey;

    fn read_into(&mut self, start: *const u8, key: &VerbsKey, bytes: &mut [u8]) -> io::Result<()> {
        for (offset, len) in pieces(bytes.len(), self.far.len()) {
            let from = Local::new(start.wrapping_add(offset), len, key);
            // SAFETY: `exchange` lends the far buffer until the request is over.
            self.exchange(len, |near, peer, far| unsafe {
                deliver((near, from), (peer, far), len)
            })?;
            bytes[offset..][..len].copy_from_slice(&self.far[..len]);
        }
        Ok(())
    }

    unsafe fn write(&mut self, start: *mut u8, key: &VerbsKey, bytes: &[u8]) -> io::Result<()> {
        for (offset, len) in pieces(bytes.len(), self.far.len()) {
            self.far[..len].copy_from_slice(&bytes[offset..][..len]);
            let into = Local::new(start.wrapping_add(offset), len, key);
            // SAFETY: the caller may write the range, and no request outlives `exchange`.
            self.exchange(len, |near, peer, far| unsafe {
                deliver((peer, far), (near, into), len)
            })?;
        }
        Ok(())
    }
}

impl Drop for VerbsLoopback {
    fn drop(&mut self) {
        if let Some(key) = self.far_key.take() {
            let start = NonNull::from(&mut self.far[0]);
            // SAFETY: the key was made for this range. If it stays registered, that is harmless:
            // it grants no remote access, and nothing can name it any longer.
            let _ = unsafe { self.verbs.deregister(start, self.far.len(), key) };
        }
    }
}

impl fmt::Debug for VerbsLoopback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerbsLoopback").field("verbs", &self.verbs).finish_non_exhaustive()
    }
}
