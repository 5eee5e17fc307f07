//! What pinhold's tests share.
//!
//! The published crates link to `c_values.rs`, `process.rs` and `skip.rs` for their unit tests, so
//! those files use only `std` and `libc`.

mod asserts;
mod c_values;
mod fake;
mod fake_cuda;
mod logging;
mod loops;
mod memory;
mod process;
mod random;
mod skip;

pub use asserts::{assert_fails, assert_says, eventually};
pub use c_values::assert_c_values;
pub use fake::{Call, Fake, FakeKey};
pub use fake_cuda::FakeCuda;
pub use logging::{logged, on_log};
pub use loops::{Loop, LoopRemote};
pub use memory::{KIB, MIB, Mapping, Mappings, PRIVATE, map, move_to_node, page};
pub use process::{
    ForkedChild, alone, alone_with_alarm, exit_after, in_child, install_filter, open_descriptors,
    pretend_an_old_kernel, process_size, refuse_system_calls, restrict_memlock, without_forks,
};
pub use random::Random;
pub use skip::skip;
