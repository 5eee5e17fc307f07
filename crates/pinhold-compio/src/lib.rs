//! Reads and writes [compio]'s files, sockets and pipes through io_uring's fixed buffers, which
//! come from a [pinhold] pool.
//!
//! ```
//! use compio::{fs::File, runtime::Runtime};
//! use pinhold_compio::{FixedIo, FixedPool};
//!
//! # let Ok(_) = Runtime::new() else { return Ok(pinhold_testkit::skip("no io_uring")) };
//! let runtime = Runtime::new()?;
//! let pool = FixedPool::builder(&runtime).build()?;
//! runtime.block_on(async {
//!     let file = File::open("/proc/self/exe").await?;
//!     let (_, buffer) = file.read_fixed_at(pool.get(4096)?, 4, 0).await.unwrap();
//!     assert_eq!(*buffer, *b"\x7fELF");
//!     Ok::<(), std::io::Error>(())
//! })?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! | When | The buffer of an operation that is under way |
//! |---|---|
//! | its future is dropped | goes back to the pool when the kernel has completed the operation |
//! | the runtime is dropped | is never handed out again, and is freed with the pool |
//!
//! In the second case, the buffer's slab is never freed unless the file is a socket, a pipe, a block
//! device or a file with data. For other files, the kernel may still use the buffer's address.

mod buffer;
mod io;
mod op;
mod pool;
mod stock;

pub use buffer::FixedBuffer;
pub use io::FixedIo;
pub use pool::{FixedPool, FixedPoolBuilder};
