//! An RDMA read: a client fetches a server's buffer, and the server does nothing meanwhile.
//!
//! ```text
//! cargo run --example rdma_read
//! ```
//!
//! It uses the first RDMA device, which each side opens for itself. Only plain numbers pass between
//! the two, as they would over a socket.

use pinhold::registrar::Verbs;
use pinhold::{Domain, Pool};
use pinhold_loopback::{Local, QueuePair, Remote};

pub(crate) fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A remote key opens a whole slab, so what peers may read has a pool of its own. Zeroing keeps
    // a buffer's earlier contents from its next reader.
    let server = Domain::builder(Verbs::open_first()?).build()?;
    let public = Pool::builder(&server).remote_read().zeroed(true).build()?;
    let mut offered = public.get(100_000)?;
    offered.iter_mut().zip((0..251).cycle()).for_each(|(byte, value)| *byte = value);
    let offered = offered.freeze();
    let (address, len, rkey) =
        (offered.as_ptr().addr() as u64, offered.len(), offered.key().rkey());

    // The client's buffers need no remote access. This buffer is declared before the queue pairs,
    // so that on an error it is dropped after them.
    let client = Domain::builder(Verbs::open_first()?).build()?;
    let private = Pool::builder(&client).build()?;
    let mut fetched = private.get(len)?;

    let mut server_end = QueuePair::new(server.registrar())?;
    let mut client_end = QueuePair::new(client.registrar())?;
    server_end.connect(client_end.address())?;
    client_end.connect(server_end.address())?;

    let into = Local::new(fetched.as_mut_ptr(), len, fetched.key());
    // SAFETY: the buffer is left alone until the completion, or the queue pair's end.
    unsafe { client_end.read(0, into, Remote::new(address, rkey)) }?;
    client_end.wait()?;

    // The server sees no completion, so it keeps `offered` until the client says that it is done.
    assert!(fetched[..] == offered[..], "the bytes arrived changed");
    println!("read {len} bytes from the server");
    Ok(())
}
