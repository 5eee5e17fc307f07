//! Where pages can lie on this machine: its NUMA nodes and its huge pages.

use std::fs;

use crate::runtime::fork::PerProcess;
use crate::sys::page_size;

struct Topology {
    nodes: Vec<u32>,
    with_cpus: Vec<u32>,
    /// For each CPU, where its node stands in `nodes`.
    rank_of_cpu: Vec<usize>,
}

fn read_topology() -> Topology {
    let read = |name: &str| {
        let text = fs::read_to_string(format!("/sys/devices/system/node/{name}"));
        parse_list(&text.unwrap_or_default())
    };
    let mut nodes = read("online");
    if nodes.is_empty() {
        nodes.push(0);
    }
    let (mut with_cpus, mut rank_of_cpu) = (Vec::new(), Vec::new());
    for (rank, node) in nodes.iter().enumerate() {
        let cpus = read(&format!("node{node}/cpulist"));
        with_cpus.extend(cpus.first().map(|_| node));
        for cpu in cpus {
            rank_of_cpu.resize(rank_of_cpu.len().max(cpu as usize + 1), 0);
            rank_of_cpu[cpu as usize] = rank;
        }
    }
    Topology { nodes, with_cpus, rank_of_cpu }
}

/// The topology is read once, even across forks, because tables are sized by it.
static TOPOLOGY: PerProcess<Topology> = PerProcess::with(read_topology);

/// Reads the kernel's list format, such as `0-3,8`.
pub(crate) fn parse_list(text: &str) -> Vec<u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

/// The nodes that are online, in order; node 0 alone where the kernel does not say.
pub(crate) fn nodes() -> &'static [u32] {
    &TOPOLOGY.get_or_inherit().nodes
}

/// Whether a node has a CPU. A node without one is the memory of a GPU or a CXL device.
pub(crate) fn has_cpus(node: u32) -> bool {
    TOPOLOGY.get_or_inherit().with_cpus.contains(&node)
}

/// Where the calling thread's node stands in [`nodes`]. It makes no system call on x86-64, nor
/// anywhere with glibc 2.35 or later.
pub(crate) fn current_rank() -> usize {
    let topology = TOPOLOGY.get_or_inherit();
    if topology.nodes.len() == 1 {
        return 0;
    }
    // SAFETY: `sched_getcpu` has no preconditions.
    let cpu = unsafe { libc::sched_getcpu() };
    topology.rank_of_cpu.get(cpu as usize).copied().unwrap_or(0)
}

/// When slabs use huge pages. They never do if less than 16 of them can be pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Transparent huge pages, once a class has grown to slabs of that size.
    #[default]
    Auto,
    /// From a class's first slab on: pages set aside in `vm.nr_hugepages` while there are any,
    /// then transparent ones. `fork` copies pinned pages, and fails if too few are left for that.
    Always,
    /// Ordinary pages only.
    Never,
}

/// The huge pages of this machine.
pub(crate) struct HugePageInfo {
    /// The size that one entry of a middle page table maps: 2 MiB with 4 KiB pages.
    pub(crate) size: usize,
    /// Whether the kernel gives transparent huge pages to those who ask.
    pub(crate) transparent: bool,
}

pub(crate) fn huge_pages() -> &'static HugePageInfo {
    static INFO: PerProcess<HugePageInfo> = PerProcess::with(|| HugePageInfo {
        size: page_size() * (page_size() / size_of::<u64>()),
        transparent: fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .is_ok_and(|setting| !setting.contains("[never]")),
    });
    INFO.get()
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_lists() {
        assert_eq!(super::parse_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert_eq!(super::parse_list("\n"), [0u32; 0]);
    }
}
