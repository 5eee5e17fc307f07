//! NVIDIA's GPUs, through CUDA's driver.

mod driver;
mod gpus;
mod host;

pub use gpus::CudaDevice;
pub use host::{Cuda, CudaKey};
