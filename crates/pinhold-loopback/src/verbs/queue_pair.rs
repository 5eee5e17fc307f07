//! A reliable connection, with one buffer for each work request.

use std::ffi::{CStr, c_int};
use std::time::{Duration, Instant};
use std::{fmt, io, process, ptr, thread};

use pinhold::registrar::{Verbs, VerbsKey};

use super::abi::*;
use super::library::{Library, check, made};
use super::port::{Address, Port};

/// How many sends, and how many receives, may be in flight.
const DEPTH: u32 = 64;
/// The longest wait, which is enough for an emulated device on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Registered memory of this process, for a work request.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    address: u64,
    len: usize,
    lkey: u32,
}

impl Local {
    /// `len` bytes at `start`, inside the region of `key`.
    pub fn new(start: *const u8, len: usize, key: &VerbsKey) -> Self {
        Self { address: start.expose_provenance() as u64, len, lkey: key.lkey() }
    }

    fn entry(self) -> io::Result<Sge> {
        let too_long =
            |_| io::Error::new(io::ErrorKind::InvalidInput, "a work request holds under 4 GiB");
        Ok(Sge {
            addr: self.address,
            length: self.len.try_into().map_err(too_long)?,
            lkey: self.lkey,
        })
    }
}

/// A place in the peer's registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    address: u64,
    rkey: u32,
}

impl Remote {
    /// The peer's `address`, inside the region of `rkey`.
    pub fn new(address: u64, rkey: u32) -> Self {
        Self { address, rkey }
    }
}

/// A work request that has succeeded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number that the request was posted with.
    pub id: u64,
    /// For a receive, how many bytes arrived.
    pub len: usize,
}

/// One end of a reliable connection, with a completion queue of its own.
///
/// After a work request has failed, all later ones fail too. Dropping it ends all of its I/O.
pub struct QueuePair {
    library: Library,
    verbs: Verbs,
    port: Port,
    cq: Opaque,
    qp: *mut Qp,
    process: u32,
}

// SAFETY: libibverbs ties none of its objects to a thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair on the first active port, in the registrar's protection domain.
    pub fn new(verbs: &Verbs) -> io::Result<Self> {
        let (library, none) = (Library::find()?, ptr::null_mut());
        let port = Port::first_active(&library, verbs)?;
        // SAFETY: `verbs` keeps the context open.
        let cq = unsafe { (library.create_cq)(verbs.context(), 2 * DEPTH as c_int, none, none, 0) };
        let cq = made(cq, "make a completion queue")?;
        let mut this = Self {
            library,
            verbs: verbs.clone(),
            port,
            cq,
            qp: none.cast(),
            process: process::id(),
        };
        let mut shape = QpInitAttr {
            send_cq: cq,
            recv_cq: cq,
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            qp_type: IBV_QPT_RC,
            sq_sig_all: 1,
            ..<_>::default()
        };
        // SAFETY: the protection domain and the completion queue are alive.
        this.qp =
            made(unsafe { (library.create_qp)(verbs.pd(), &mut shape) }, "make a queue pair")?;
        let initial = QpAttr {
            qp_state: IBV_QPS_INIT,
            port_num: this.port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ..<_>::default()
        };
        this.modify(initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        Ok(this)
    }

    /// Two queue pairs that are connected to each other.
    pub fn pair(verbs: &Verbs) -> io::Result<(Self, Self)> {
        let (mut one, mut other) = (Self::new(verbs)?, Self::new(verbs)?);
        one.connect(other.address())?;
        other.connect(one.address())?;
        Ok((one, other))
    }

    /// What the peer must give to its [`QueuePair::connect`].
    pub fn address(&self) -> Address {
        // SAFETY: the queue pair is alive.
        Address { queue_pair: unsafe { (*self.qp).qp_num }, ..self.port.address }
    }

    /// Connects to `peer`, which must do the same before either sends.
    pub fn connect(&mut self, peer: Address) -> io::Result<()> {
        let receiving = QpAttr {
            qp_state: IBV_QPS_RTR,
            path_mtu: peer.mtu.min(self.port.address.mtu).into(),
            dest_qp_num: peer.queue_pair,
            dgid: peer.gid,
            sgid_index: self.port.gid_index.unwrap_or(0),
            hop_limit: 64,
            dlid: peer.lid,
            is_global: self.port.gid_index.is_some().into(),
            path_port: self.port.number,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12, // 0.64 ms
            ..<_>::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(receiving, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        let sending = QpAttr {
            qp_state: IBV_QPS_RTS,
            timeout: 18, // about a second
            retry_cnt: 7,
            rnr_retry: 7, // for ever, so a send waits for its receive
            max_rd_atomic: 1,
            ..<_>::default()
        };
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(sending, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Posts a send of `from`, for the peer's oldest receive.
    pub fn send(&mut self, id: u64, from: Local) -> io::Result<()> {
        self.post(IBV_WR_SEND, id, from, Remote::new(0, 0))
    }

    /// Posts a receive.
    ///
    /// # Safety
    ///
    /// The device may write `into` until the request completes or `self` is dropped.
    pub unsafe fn receive(&mut self, id: u64, into: Local) -> io::Result<()> {
        let entry = into.entry()?;
        let request =
            RecvWr { wr_id: id, sg_list: &entry, num_sge: (into.len > 0).into(), ..<_>::default() };
        let post = self.context().post_recv.expect("every driver can receive");
        // SAFETY: the driver copies the request, and the caller lets the device write the memory.
        check(unsafe { post(self.qp, &request, &mut ptr::null()) }, "post a receive")
    }

    /// Posts an RDMA read.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::receive`].
    pub unsafe fn read(&mut self, id: u64, into: Local, from: Remote) -> io::Result<()> {
        self.post(IBV_WR_RDMA_READ, id, into, from)
    }

    /// Posts an RDMA write. Whoever granted remote write to that memory answers for it.
    pub fn write(&mut self, id: u64, from: Local, into: Remote) -> io::Result<()> {
        self.post(IBV_WR_RDMA_WRITE, id, from, into)
    }

    /// The next completion if there is one, or the error of a request that failed.
    pub fn poll(&mut self) -> io::Result<Option<Completion>> {
        let (poll, mut done) = (self.context().poll_cq.expect("every driver polls"), Wc::default());
        // SAFETY: the queue is alive, and `done` has room for one entry.
        match unsafe { poll(self.cq, 1, &mut done) } {
            0 => Ok(None),
            ..0 => Err(io::Error::other("cannot poll the completion queue")),
            _ if done.status == IBV_WC_SUCCESS => {
                Ok(Some(Completion { id: done.wr_id, len: done.byte_len as usize }))
            }
            _ => {
                // SAFETY: the library has a constant C string for any number.
                let why = unsafe { CStr::from_ptr((self.library.wc_status_str)(done.status)) };
                Err(io::Error::other(format!("a work request failed: {}", why.to_string_lossy())))
            }
        }
    }

    /// As [`QueuePair::poll`], but waits for up to a minute.
    pub fn wait(&mut self) -> io::Result<Completion> {
        wait_for(|| self.poll())
    }

    fn post(&mut self, opcode: u32, id: u64, local: Local, remote: Remote) -> io::Result<()> {
        let entry = local.entry()?;
        let request = SendWr {
            wr_id: id,
            sg_list: &entry,
            // To some cards, an entry of length 0 means 2 GiB.
            num_sge: (local.len > 0).into(),
            opcode,
            remote_addr: remote.address,
            rkey: remote.rkey,
            ..<_>::default()
        };
        let post = self.context().post_send.expect("every driver can send");
        // SAFETY: the driver copies the request. The device checks the keys, and writes local
        // memory only for `read`, whose caller allows it.
        check(unsafe { post(self.qp, &request, &mut ptr::null()) }, "post a work request")
    }

    fn modify(&mut self, mut attributes: QpAttr, mask: c_int) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and `attributes` is valid for the call.
        let status =
            unsafe { (self.library.modify_qp)(self.qp, &mut attributes, mask | IBV_QP_STATE) };
        check(status, "connect the queue pair")
    }

    fn context(&self) -> &Context {
        // SAFETY: `verbs` keeps the context open, and this part of it never changes.
        unsafe { &*self.verbs.context().cast() }
    }
}

/// Calls `poll` until it gives something.
pub(super) fn wait_for<T>(mut poll: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        for _ in 0..256 {
            if let Some(found) = poll()? {
                return Ok(found);
            }
        }
        // A software device needs this processor in order to make progress.
        thread::yield_now();
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, "no work request completed within a minute"))
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // In a forked child, both queues are still the parent's.
        if self.process == process::id() {
            // SAFETY: both queues are ours, and are not used again.
            unsafe {
                if !self.qp.is_null() {
                    (self.library.destroy_qp)(self.qp);
                }
                (self.library.destroy_cq)(self.cq);
            }
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("address", &self.address()).finish_non_exhaustive()
    }
}
