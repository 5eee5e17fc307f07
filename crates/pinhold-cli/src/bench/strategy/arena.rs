//! Has another process produce each message in an arena's block, which this process claims and
//! sends.
//!
//! The producers are forked when a pass is set up, so they have the pass's messages at the same
//! addresses. Only a thread's first message, the warm-up, is made after the fork, and so is
//! produced here.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{hint, io, panic, thread};

use anyhow::{Context, Result, ensure};
use pinhold::arena::Attachment;
use pinhold::{Arena, Block, Domain, Handle, Registrar};

use super::interface::{Message, Shape, Strategy, Wire};

struct InArena<R: Registrar> {
    producers: Vec<Producer>,
    attachment: Attachment<R>,
    arena: Arena,
}

pub(super) fn make<R: Registrar>(domain: &Domain<R>, shape: Shape) -> Result<Box<dyn Strategy<R>>> {
    let size = (shape.size + shape.size / 8 + (64 << 10)) * shape.threads + (1 << 20);
    let builder = Arena::anonymous().size(size).sub_pools_per_node(1);
    let arena = builder.max_clients(shape.threads + 1).create()?;
    let producers = (0..shape.threads).map(|_| Producer::start(&arena)).collect::<Result<_>>()?;
    Ok(Box::new(InArena { producers, attachment: arena.attach(domain)?, arena }))
}

impl<R: Registrar> Strategy<R> for InArena<R> {
    fn send(&self, message: Message<'_>, own: &mut [u8], wire: Wire<'_, R>) -> Result<()> {
        // Relaxed: a thread reads only what it wrote itself, and the number guards nothing.
        let me = own.as_ptr().addr();
        let producer = self.producers.iter().find(|producer| producer.customer.load(Relaxed) == me);
        let block = match producer {
            Some(producer) => self.arena.claim(producer.order(message)?)?,
            None => produce(&self.arena, message)?,
        };
        wire.send(&block, self.attachment.hold(&block)?.key())?;
        if producer.is_none() {
            let hire =
                |it: &Producer| it.customer.compare_exchange(0, me, Relaxed, Relaxed).is_ok();
            ensure!(self.producers.iter().any(hire), "there are more threads than producers");
        }
        Ok(())
    }
}

fn produce(arena: &Arena, message: Message<'_>) -> Result<Block> {
    let mut block = arena.alloc(message.len())?;
    message.produce_in(&mut block);
    Ok(block)
}

/// Memory that a thread and its producer share. `len` says whose turn it is: the producer's
/// unless it is 0. It is stored with Release and awaited with Acquire, which publishes the other
/// fields.
struct Mailbox {
    len: AtomicUsize,
    address: AtomicUsize,
    handle: [AtomicU64; 2],
}

struct Producer {
    pid: libc::pid_t,
    mailbox: NonNull<Mailbox>,
    /// Names the thread that this producer serves, by the address of that thread's own buffer.
    customer: AtomicUsize,
}

// SAFETY: the mailbox has only atomics.
unsafe impl Sync for Producer {}

/// Spins, and then yields for as long as `goes_on`. Says whether `is_ready` came true.
fn wait(is_ready: impl Fn() -> bool, goes_on: impl Fn() -> bool) -> bool {
    loop {
        for _ in 0..500 {
            if is_ready() {
                return true;
            }
            hint::spin_loop();
        }
        if !goes_on() {
            return false;
        }
        thread::yield_now();
    }
}

impl Producer {
    fn start(arena: &Arena) -> Result<Self> {
        let (protection, len) = (libc::PROT_READ | libc::PROT_WRITE, size_of::<Mailbox>());
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping at an address that the kernel picks disturbs nothing.
        let page = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        let mailbox = NonNull::new(page.cast()).filter(|_| page != libc::MAP_FAILED);
        let mailbox = mailbox.ok_or_else(io::Error::last_os_error).context("cannot map a page")?;
        let mut producer = Self { pid: 0, mailbox, customer: AtomicUsize::new(0) };
        producer.mailbox().len.store(1, Release);
        let parent = std::process::id();
        // SAFETY: the child uses only the arena and `malloc`, which both work after a fork, and
        // ends with `_exit`.
        unsafe {
            producer.pid = libc::fork();
            if producer.pid == 0 {
                let is_wanted = || std::os::unix::process::parent_id() == parent;
                let _ = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                    producer.serve(arena, is_wanted)
                }));
                libc::_exit(1);
            }
        }
        ensure!(producer.pid > 0, "cannot start a process: {}", io::Error::last_os_error());
        producer.answer()?;
        Ok(producer)
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the page is mapped until `drop`, and zeroes are a `Mailbox`.
        unsafe { self.mailbox.as_ref() }
    }

    fn serve(&self, arena: &Arena, is_wanted: impl Fn() -> bool) -> Result<()> {
        let mailbox = self.mailbox();
        // This joins the arena, and takes the page faults out of the timing.
        arena.alloc(arena.capacity())?.fill(0);
        mailbox.len.store(0, Release);
        while wait(|| mailbox.len.load(Acquire) != 0, &is_wanted) {
            let start = ptr::with_exposed_provenance(mailbox.address.load(Relaxed));
            // SAFETY: this process has its own copy of the pass's messages, which nothing changes.
            let content = unsafe { std::slice::from_raw_parts(start, mailbox.len.load(Relaxed)) };
            let handle = produce(arena, Message::new(content))?.export().to_bytes();
            for (word, bytes) in mailbox.handle.iter().zip(handle.as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
            mailbox.len.store(0, Release);
        }
        Ok(())
    }

    fn order(&self, message: Message<'_>) -> Result<Handle> {
        self.mailbox().address.store(message.0.as_ptr().expose_provenance(), Relaxed);
        self.mailbox().len.store(message.len(), Release);
        self.answer()
    }

    fn answer(&self) -> Result<Handle> {
        // SAFETY: zeroes are a `siginfo_t`, which the call fills. It leaves the child unreaped.
        let is_alive = || unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let how = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
            libc::waitid(libc::P_PID, self.pid as _, &mut info, how) == 0 && info.si_pid() == 0
        };
        ensure!(
            wait(|| self.mailbox().len.load(Acquire) == 0, is_alive),
            "the producing process failed"
        );
        let words = self.mailbox().handle.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        Ok(Handle::from_bytes(words.as_flattened().try_into().expect("it has 16 bytes")))
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        // SAFETY: the child is ours and not reaped yet, and nothing uses the mailbox any more.
        unsafe {
            if self.pid > 0 {
                libc::kill(self.pid, libc::SIGKILL);
                libc::waitpid(self.pid, ptr::null_mut(), 0);
            }
            libc::munmap(self.mailbox.as_ptr().cast(), size_of::<Mailbox>());
        }
    }
}
