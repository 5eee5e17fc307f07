//! A server that allocates and frees on behalf of its clients, over a Unix socket.
//!
//! Clients could allocate for themselves. A server is for when one process should decide who gets
//! how much, and on which sub-pool.
//!
//! ```text
//! cargo run --example arena_server serve /tmp/arena.sock &
//! cargo run --example arena_server send /tmp/arena.sock hello
//! ```

use std::error::Error;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::{env, process, thread};

use pinhold::{Arena, Handle};

/// This request is followed by a length. The answer is a handle.
const ALLOCATE: u8 = 1;
/// This request is followed by a handle. The answer is the sum of the block's bytes.
const CONSUME: u8 = 2;

fn receive<const N: usize>(stream: &mut UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// Answers one client until it hangs up. Its blocks come from the sub-pool of `client_id`.
pub fn serve(arena: &Arena, mut stream: UnixStream, client_id: u64) -> io::Result<()> {
    while let Ok([request]) = receive(&mut stream) {
        match request {
            ALLOCATE => {
                let len = usize::from_le_bytes(receive(&mut stream)?);
                let block = arena.request(len).client_id(client_id).alloc()?;
                stream.write_all(&block.export().to_bytes())?;
            }
            CONSUME => {
                let block = arena.claim(Handle::from_bytes(receive(&mut stream)?))?;
                let sum: u64 = block.iter().copied().map(u64::from).sum();
                drop(block);
                stream.write_all(&sum.to_le_bytes())?;
            }
            _ => return Err(io::Error::other("unknown request")),
        }
    }
    Ok(())
}

/// Gets a block from the server, fills it, and gives it back. Only handles cross the socket.
pub fn send(arena: &Arena, stream: &mut UnixStream, message: &[u8]) -> io::Result<u64> {
    stream.write_all(&[&[ALLOCATE], &message.len().to_le_bytes()[..]].concat())?;
    let mut block = arena.claim(Handle::from_bytes(receive(stream)?))?;
    block.copy_from_slice(message);
    stream.write_all(&[&[CONSUME], &block.export().to_bytes()[..]].concat())?;
    receive(stream).map(u64::from_le_bytes)
}

fn run(arguments: &[&str]) -> Result<(), Box<dyn Error>> {
    let builder = Arena::builder("example-server").size(16 << 20).temporary(true);
    match *arguments {
        ["serve", socket] => {
            let arena = builder.open_or_create()?;
            for (stream, client_id) in UnixListener::bind(socket)?.incoming().zip(0..) {
                let (arena, stream) = (arena.clone(), stream?);
                thread::spawn(move || {
                    if let Err(error) = serve(&arena, stream, client_id) {
                        eprintln!("client {client_id}: {error}");
                    }
                });
            }
        }
        ["send", socket, message] => {
            let sum =
                send(&builder.open()?, &mut UnixStream::connect(socket)?, message.as_bytes())?;
            println!("the server read {} bytes, which add up to {sum}", message.len());
        }
        _ => return Err("usage: arena_server serve SOCKET | send SOCKET MESSAGE".into()),
    }
    Ok(())
}

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let Err(error) = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        eprintln!("error: {error}");
        process::exit(1);
    }
}
