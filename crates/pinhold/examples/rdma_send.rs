//! RDMA sends and receives, from and into a pool's buffers.
//!
//! ```text
//! cargo run --example rdma_send
//! ```
//!
//! It uses the first RDMA device. Both ends are in this process; a real program makes its queue
//! pairs on `verbs.pd()` with any verbs library, and takes only addresses and keys from pinhold.

use pinhold::registrar::Verbs;
use pinhold::{Buffer, Domain, Pool};
use pinhold_loopback::{Local, QueuePair};

const LONGEST: usize = 16 << 10;
const LENGTHS: [usize; 4] = [0, 5, 4096, LONGEST];

pub(crate) fn main() -> Result<(), Box<dyn std::error::Error>> {
    let domain = Domain::builder(Verbs::open_first()?).build()?;
    // With a reserve for receives, no flood of sends can leave the peer's messages without a buffer.
    let receives = Pool::builder(&domain).reserve(256 << 10).build()?;
    let sends = Pool::builder(&domain).build()?;

    // The buffers are declared before the queue pairs, so that on an error they are dropped last.
    let (mut inbox, mut outbox) = (Vec::new(), Vec::new());
    let (mut sender, mut receiver) = QueuePair::pair(domain.registrar())?;

    for (id, len) in (0..).zip(LENGTHS) {
        inbox.push(receives.get(LONGEST)?);
        // SAFETY: the buffer is left alone until its completion, or the queue pair's end.
        unsafe { receiver.receive(id, entry(&mut inbox[id as usize])) }?;

        outbox.push(sends.get(len)?);
        let buffer = &mut outbox[id as usize];
        buffer.fill(b'a' + id as u8);
        sender.send(id, entry(buffer))?;
    }
    for _ in LENGTHS {
        sender.wait()?;
        let arrival = receiver.wait()?;
        let (received, sent) = (&mut inbox[arrival.id as usize], &outbox[arrival.id as usize]);
        received.set_len(arrival.len)?;
        assert!(received[..] == sent[..], "message {} arrived changed", arrival.id);
        println!("received message {} of {} bytes", arrival.id, received.len());
    }
    Ok(())
}

/// A work request needs an address, a length and the local key.
fn entry(buffer: &mut Buffer<Verbs>) -> Local {
    Local::new(buffer.as_mut_ptr(), buffer.len(), buffer.key())
}
