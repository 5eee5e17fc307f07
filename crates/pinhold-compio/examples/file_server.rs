//! A file server on compio, with fixed buffers and with plain vectors in turn. Its clients check
//! every byte, and it reports the server's CPU time for each byte.
//!
//! ```sh
//! cargo run --release --example file_server -- [--direct] [FOLDER]
//! ```
//!
//! The file is made in that folder, and is served over TCP on this machine: from the page cache, or
//! with `O_DIRECT`. A request is an offset and a length, and the reply is those bytes.

#![forbid(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, process, thread};

use compio::BufResult;
use compio::buf::{IntoInner, IoBuf};
use compio::fs::{File, OpenOptions};
use compio::io::{AsyncReadAtExt, AsyncReadExt, AsyncWriteExt};
use compio::net::{TcpListener, TcpStream};
use compio::runtime::{self, Runtime};
use pinhold_compio::{FixedIo, FixedPool};
use rustix::fs::OFlags;
use rustix::time::{ClockId, clock_gettime};

const CLIENTS: usize = 4;
const LONGEST: usize = 1 << 20;

/// The next request's offset and length, or `None` when the client has left.
async fn next_request(stream: &mut TcpStream) -> io::Result<Option<(u64, usize)>> {
    let BufResult(result, bytes) = stream.read_exact([0; 16]).await;
    let request = u128::from_le_bytes(bytes);
    match (result, request as u64, (request >> 64) as usize) {
        (Ok(()), offset, len @ ..=LONGEST) => Ok(Some((offset, len))),
        (Ok(()), _, len) => Err(io::Error::other(format!("a request for {len} bytes is too long"))),
        (Err(error), ..) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        (Err(error), ..) => Err(error),
    }
}

/// Takes a buffer for each request, so an idle connection has none.
async fn serve_fixed(mut stream: TcpStream, file: File, pool: FixedPool) -> io::Result<()> {
    while let Some((offset, len)) = next_request(&mut stream).await? {
        let mut buffer = pool.get_async(len).await?;
        while buffer.len() < len {
            let (done, count) = (buffer.len(), len - buffer.len());
            let read = file.read_fixed_at(buffer, count, offset.saturating_add(done as u64)).await;
            if read.0? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            buffer = read.1;
        }
        stream.write_all_fixed(buffer).await.0?;
    }
    Ok(())
}

/// Keeps one vector for each connection, so that it pays for no allocation.
async fn serve_plain(mut stream: TcpStream, file: File) -> io::Result<()> {
    let mut buffer = Vec::<u8>::new();
    while let Some((offset, len)) = next_request(&mut stream).await? {
        // `O_DIRECT` needs an aligned part of it.
        buffer.resize(len + 4096, 0);
        let start = buffer.as_ptr().addr().wrapping_neg() % 4096;
        let read = file.read_exact_at(buffer.slice(start..start + len), offset).await;
        read.0?;
        let written = stream.write_all(read.1).await;
        written.0?;
        buffer = written.1.into_inner();
    }
    Ok(())
}

fn cpu_seconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Asks for `requests` random parts of the file, and checks them. Returns its own CPU time.
fn client(
    server: SocketAddr,
    content: &[u8],
    (len, requests): (usize, usize),
    seed: u64,
) -> io::Result<f64> {
    let (mut stream, mut reply) = (std::net::TcpStream::connect(server)?, vec![0; len]);
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    for number in random(seed).take(requests) {
        let offset = number as usize % (content.len() / len) * len;
        stream.write_all(&((len as u128) << 64 | offset as u128).to_le_bytes())?;
        stream.read_exact(&mut reply)?;
        if reply != content[offset..][..len] {
            return Err(io::Error::other(format!("the {len} bytes at {offset} arrived changed")));
        }
    }
    Ok(cpu_seconds(ClockId::ThreadCPUTime))
}

/// Knuth's linear congruential generator.
fn random(seed: u64) -> impl Iterator<Item = u64> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1));
    std::iter::successors(Some(seed), next).skip(2).map(|state| state >> 32)
}

/// Serves [`CLIENTS`] connections, from `pool` or else from vectors.
async fn serve(listener: TcpListener, file: File, pool: Option<&FixedPool>) -> io::Result<()> {
    let mut connections = Vec::new();
    for _ in 0..CLIENTS {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        connections.push(match pool {
            Some(pool) => runtime::spawn(serve_fixed(stream, file.clone(), pool.clone())),
            None => runtime::spawn(serve_plain(stream, file.clone())),
        });
    }
    for connection in connections {
        connection.await.expect("no task panics")?;
    }
    Ok(())
}

/// The served file, which is removed in the end.
struct Served {
    path: PathBuf,
    content: Vec<u8>,
    flags: OFlags,
}

impl Served {
    fn create(folder: &Path, len: usize, flags: OFlags) -> io::Result<Self> {
        let words = random(0).flat_map(|number| (number as u32).to_le_bytes());
        let path = folder.join(format!("pinhold-file-server-{}", process::id()));
        let served = Self { path, content: words.take(len).collect(), flags };
        fs::write(&served.path, &served.content)?;
        fs::File::open(&served.path)?.sync_all()?;
        Ok(served)
    }

    /// Serves each client that many requests of that length. Returns the nanoseconds of CPU for each
    /// byte, over all threads but the clients'.
    fn round(
        &self,
        runtime: &Runtime,
        load: (usize, usize),
        pool: Option<&FixedPool>,
    ) -> io::Result<f64> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(self.flags.bits() as i32);
        let file = runtime.block_on(options.open(&self.path))?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let (address, before) = (listener.local_addr()?, cpu_seconds(ClockId::ProcessCPUTime));
        let of_clients = thread::scope(|scope| {
            let start = |seed| scope.spawn(move || client(address, &self.content, load, seed));
            let clients = Vec::from_iter((1..=CLIENTS as u64).map(start));
            runtime.block_on(serve(listener, file, pool))?;
            clients
                .into_iter()
                .map(|it| it.join().expect("no client panics"))
                .sum::<io::Result<f64>>()
        })?;
        let of_server = cpu_seconds(ClockId::ProcessCPUTime) - before - of_clients;
        Ok(of_server * 1e9 / (CLIENTS * load.0 * load.1) as f64)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Prints a line for each length of request. A round moves about `bytes`, and the two kinds of
/// buffer take turns for `pairs` rounds each.
fn report(runtime: &Runtime, served: &Served, bytes: usize, pairs: usize) -> io::Result<()> {
    let pool = FixedPool::builder(runtime).build()?;
    println!("request   fixed ns/B   plain ns/B   fixed/plain (median, least, most)");
    for len in [4 << 10, 16 << 10, 64 << 10, 256 << 10, LONGEST] {
        let load = (len, (bytes / CLIENTS / len.max(64 << 10)).max(1));
        let pair =
            |_| Ok([served.round(runtime, load, Some(&pool))?, served.round(runtime, load, None)?]);
        let pairs: Vec<_> = (0..pairs).map(pair).collect::<io::Result<_>>()?;
        let sorted = |of: fn(&[f64; 2]) -> f64| {
            let mut figures = Vec::from_iter(pairs.iter().map(of));
            figures.sort_by(f64::total_cmp);
            figures
        };
        let [fixed, plain, ratio] =
            [sorted(|it| it[0]), sorted(|it| it[1]), sorted(|it| it[0] / it[1])];
        let (middle, last) = (pairs.len() / 2, pairs.len() - 1);
        println!(
            "{:4} KiB {:11.3} {:12.3}   {:.2} ({:.2} to {:.2})",
            len >> 10,
            fixed[middle],
            plain[middle],
            ratio[middle],
            ratio[0],
            ratio[last]
        );
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut args = env::args_os().skip(1).peekable();
    let flags = args.next_if(|it| it == "--direct").map_or(OFlags::empty(), |_| OFlags::DIRECT);
    let folder = args.next().map_or_else(env::temp_dir, PathBuf::from);
    report(&Runtime::new()?, &Served::create(&folder, 64 << 20, flags)?, 128 << 20, 21)
}

#[test]
fn every_byte_arrives_and_a_wrong_one_is_noticed() {
    let Ok(runtime) = Runtime::new() else { return pinhold_testkit::skip("no io_uring") };
    let mut served = Served::create(&env::temp_dir(), 2 * LONGEST, OFlags::empty()).unwrap();
    report(&runtime, &served, 8 * LONGEST, 1).unwrap();
    served.content.iter_mut().step_by(LONGEST).for_each(|byte| *byte ^= 1);
    let error = served.round(&runtime, (LONGEST, 1), None).unwrap_err();
    pinhold_testkit::assert_says(&error, "arrived changed");
}
