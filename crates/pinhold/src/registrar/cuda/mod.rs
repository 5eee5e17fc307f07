//! NVIDIA's GPUs, through CUDA's driver.

mod allocations;
mod direct;
mod driver;
mod gpus;
mod host;

pub(crate) use allocations::Allocations;
pub use direct::GpuDirect;
pub use gpus::CudaDevice;
pub use host::{Cuda, CudaKey};
