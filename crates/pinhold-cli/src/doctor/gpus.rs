//! CUDA's driver, its GPUs, and the ways for an RDMA card to reach their memory. No check makes a
//! context, which would take memory from a job on that GPU.

use std::path::Path;

use pinhold::registrar::{Cuda, CudaDevice};
use serde_json::json;

use super::finding::Finding;

/// The module's name in NVIDIA's driver, and its older one.
const PEERMEM: [&str; 2] = ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"];

pub(super) fn cuda() -> Finding {
    let found = Cuda::devices().and_then(|gpus| Ok((gpus, Cuda::driver_version()?)));
    let (gpus, (major, minor)) = match found {
        Ok(found) => found,
        Err(error) => {
            let facts = json!({ "driver": null, "devices": [] });
            return Finding::refused(&error, "Check `nvidia-smi`.").with(facts);
        }
    };
    let names = Vec::from_iter(gpus.iter().map(|gpu| format!("{}: {}", gpu.ordinal(), gpu.name())));
    let facts = gpus.iter().map(|gpu| {
        json!({
            "ordinal": gpu.ordinal(),
            "name": gpu.name(),
            "gpu_direct": gpu.supports_gpu_direct(),
            "dma_buf": gpu.supports_dma_buf(),
        })
    });
    Finding::ok(format!("the driver is for CUDA {major}.{minor}; {}", names.join("; ")))
        .with(json!({ "driver": format!("{major}.{minor}"), "devices": Vec::from_iter(facts) }))
}

pub(super) fn gpu_direct() -> Finding {
    let gpus = Cuda::devices().unwrap_or_default();
    let count = |has: fn(&CudaDevice) -> bool| gpus.iter().filter(|gpu| has(gpu)).count();
    let has_peermem = PEERMEM.iter().any(|module| Path::new(module).exists());
    let dma_buf = count(CudaDevice::supports_dma_buf);
    let able = count(|gpu| gpu.supports_dma_buf() || gpu.supports_gpu_direct());
    judge([gpus.len(), able, dma_buf], has_peermem)
        .with(json!({ "dma_buf": dma_buf > 0, "peermem": has_peermem }))
}

/// It gets the counts of all GPUs, of those with GPUDirect RDMA, and of those with dma-buf.
fn judge([all, able, dma_buf]: [usize; 3], has_peermem: bool) -> Finding {
    if all == 0 {
        return Finding::missing(
            "no GPU",
            "See `cuda` above. Only RDMA on device memory needs it.",
        );
    }
    let peermem = if has_peermem { "loaded" } else { "not loaded" };
    let detail = format!("dma-buf on {dma_buf} of {all} GPUs; nvidia-peermem is {peermem}");
    let reached = if has_peermem { able } else { dma_buf };
    let fix = match reached < able {
        true => "For dma-buf, install NVIDIA's open kernel modules. Or `modprobe nvidia-peermem`.",
        false => "A GPU lacks GPUDirect RDMA, as GeForce models do. Copy through host memory.",
    };
    match reached {
        0 => Finding::missing(detail, fix),
        _ if reached < all => Finding::limited(detail, fix),
        _ => Finding::ok(detail),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_way_will_do_for_a_gpu_that_is_able() {
        for (counts, has_peermem, status, fix) in [
            ([2, 2, 2], false, "ok", ""),
            ([2, 2, 0], true, "ok", ""),
            ([2, 2, 1], false, "limited", "modprobe"),
            ([2, 2, 0], false, "missing", "modprobe"),
            ([2, 1, 0], true, "limited", "lacks GPUDirect"),
            ([2, 0, 0], true, "missing", "lacks GPUDirect"),
            ([0, 0, 0], true, "missing", "`cuda`"),
        ] {
            let finding = judge(counts, has_peermem);
            assert_eq!(finding.status, status, "{counts:?}");
            assert!(finding.fix.unwrap_or_default().contains(fix), "{counts:?}");
        }
    }
}
