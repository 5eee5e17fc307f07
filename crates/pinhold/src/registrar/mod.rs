//! Registrars: what pins memory and gives a device's key for it.

mod access;
#[cfg(any(feature = "fabric", feature = "ucx"))]
mod adopted;
mod any;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "fabric")]
mod fabric;
mod failure;
mod interface;
mod limits;
mod mlock;
#[cfg(not(feature = "cuda"))]
mod no_cuda;
mod refusal;
mod several;
#[cfg(feature = "ucx")]
mod ucx;
mod uring;
mod verbs;

pub use access::Access;
pub use any::{Any, AnyKey};
#[cfg(feature = "cuda")]
pub(crate) use cuda::Allocations;
#[cfg(feature = "cuda")]
pub use cuda::{Cuda, CudaDevice, CudaKey, GpuDirect};
#[cfg(feature = "fabric")]
pub use fabric::{Fabric, FabricKey};
pub(crate) use failure::{LeftRegistered, in_own_words};
// With a glob, `api/rust.txt` names the trait by this module and not by the crate's root.
pub use interface::*;
pub use limits::Limits;
pub use mlock::{Mlock, MlockKey};
#[cfg(not(feature = "cuda"))]
pub(crate) use no_cuda::NoAllocations as Allocations;
pub use several::{Both, Several, Subset};
#[cfg(feature = "ucx")]
pub use ucx::{Ucx, UcxKey};
pub use uring::{Uring, UringKey};
pub(crate) use verbs::Unmarker;
pub use verbs::{Verbs, VerbsDevice, VerbsKey};
