//! Two NUMA nodes, huge pages, cgroup limits and verbs.

use std::fs;
use std::process::Command;

use pinhold::registrar::Verbs;
use pinhold::{Access, Arena, Domain, ErrorKind, Handle};
use pinhold_loopback::{Local, QueuePair, Remote};
use pinhold_testkit::{Mappings, alone, logged, move_to_node, page};

use crate::support::*;

/// The node that the kernel reports for each page.
fn nodes_of(bytes: &[u8]) -> Vec<i32> {
    const NODE_OF_ADDRESS: libc::c_ulong = 3;
    let node_of = |page: &[u8]| {
        let mut node = -1;
        // SAFETY: the call writes only `node`.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &mut node,
                0usize,
                0usize,
                page.as_ptr(),
                NODE_OF_ADDRESS,
            )
        };
        assert_eq!(status, 0);
        node
    };
    bytes.chunks(page()).map(node_of).collect()
}

fn is_on(bytes: &[u8], node: i32) -> bool {
    nodes_of(bytes).iter().all(|&found| found == node)
}

#[test]
#[ignore = "needs the guest"]
fn blocks_are_on_the_threads_node_until_that_is_full() {
    let (_folder, builder) = named();
    for builder in [builder, Arena::anonymous()] {
        let arena = builder.size(16 * MIB).sub_pools_per_node(2).create().unwrap();
        let nodes: Vec<_> =
            arena.stats().unwrap().sub_pools().iter().map(|one| one.node()).collect();
        assert_eq!(nodes, [0, 0, 1, 1].map(Some));
        for node in [1, 0] {
            move_to_node(node as u32);
            let blocks: Vec<_> = std::iter::from_fn(|| arena.alloc(MIB).ok()).take(12).collect();
            assert!(blocks[..6].iter().all(|block| is_on(block, node)));
            assert!(blocks[7..].iter().all(|block| is_on(block, 1 - node)));
            drop(blocks);
            assert!(is_on(&arena.alloc(7 * MIB).unwrap(), node), "it has two sub-pools");
            // A freed block of the other node must not serve this node's next request.
            drop(arena.request(4 * KIB).client_id(2 - 2 * node as u64).alloc());
            assert!(is_on(&arena.alloc(4 * KIB).unwrap(), node));
        }
    }
}

#[test]
#[ignore = "needs the guest"]
fn an_arena_can_be_interleaved_or_kept_to_one_node() {
    let builder = Arena::anonymous().size(8 * MIB);
    let nodes = nodes_of(&builder.clone().interleave(true).create().unwrap().alloc(MIB).unwrap());
    assert!(nodes.windows(2).all(|pair| pair[0] != pair[1]));
    move_to_node(0);
    assert!(is_on(&builder.clone().nodes([1]).create().unwrap().alloc(7 * MIB).unwrap(), 1));

    let total = fs::read_to_string("/sys/devices/system/node/node1/meminfo").unwrap();
    let kib: usize = total.split_whitespace().nth(3).unwrap().parse().unwrap();
    assert_fails(builder.nodes([1]).size(kib * KIB).create(), ErrorKind::Exhausted, "available");
}

#[test]
#[ignore = "needs the guest"]
fn huge_pages_are_real_and_bound_or_an_error() {
    alone(|| {
        let mapped = |fields: &[&str]| {
            let totals = Mappings::totals();
            let all = totals.iter().next().unwrap();
            fields.iter().map(|field| all.size(field)).sum::<usize>()
        };
        let (_folder, named) = named();
        for (builder, fields) in [
            (Arena::anonymous(), &["Shared_Hugetlb", "Private_Hugetlb"][..]),
            (named, &["ShmemPmdMapped"]),
        ] {
            let arena = builder.size(10 * MIB).huge_pages(true).create().unwrap();
            for node in [0, 1] {
                let mut block = arena.request(4 * MIB).client_id(node as u64).alloc().unwrap();
                block.fill(1);
                assert!(is_on(&block, node));
            }
            assert!(mapped(fields) >= 8 * MIB, "{fields:?}");
        }
        let too_many = Arena::anonymous().size(4096 * MIB).huge_pages(true).create();
        assert_fails(too_many, ErrorKind::Exhausted, "vm.nr_hugepages");
    });
}

fn mount(arguments: &[&str]) {
    Command::new("mount").args(arguments).status().unwrap();
}

#[test]
#[ignore = "needs the guest"]
fn small_limits_are_errors_that_name_the_fix() {
    alone(|| {
        // SAFETY: the call takes no pointers.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        mount(&["-t", "tmpfs", "-o", "size=16M", "small", "/dev/shm"]);
        assert_fails(
            Arena::builder("a").size(20 * MIB).create(),
            ErrorKind::Exhausted,
            "--shm-size",
        );
        logged();
        log::set_max_level(log::LevelFilter::Warn);
        for (size, warnings) in [(8 * MIB, 0), (15 * MIB, 1)] {
            Arena::builder("a").size(size).temporary(true).create().unwrap();
            let said = logged();
            assert_eq!(said.matches("leaves only 1 MiB").count(), warnings, "{said}");
        }

        mount(&["-t", "cgroup2", "groups", "/sys/fs/cgroup"]);
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
        fs::create_dir_all("/sys/fs/cgroup/arena").unwrap();
        fs::write("/sys/fs/cgroup/arena/memory.max", "64M").unwrap();
        fs::write("/sys/fs/cgroup/arena/cgroup.procs", "0").unwrap();
        let _first = anonymous(40 * MIB);
        assert_fails(Arena::anonymous().size(40 * MIB).create(), ErrorKind::Exhausted, "--memory");

        fs::write("/sys/fs/cgroup/arena/memory.max", "1G").unwrap();
        fs::write("/sys/fs/cgroup/arena/memory.high", "64M").unwrap();
        let refused = Arena::anonymous().size(40 * MIB).create();
        assert_fails(refused, ErrorKind::Exhausted, "memory.high");
        assert_eq!(pinhold::Budget::default().limit(), 32 * MIB);
    });
}

/// Every node of the guest has CPUs, so the test hides node 1's list of them.
#[test]
#[ignore = "needs the guest"]
fn a_node_without_a_cpu_is_used_only_on_request() {
    alone(|| {
        // SAFETY: the call takes only a number.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        mount(&["--bind", "/dev/null", "/sys/devices/system/node/node1/cpulist"]);
        for (builder, node) in [(Arena::anonymous(), 0), (Arena::anonymous().nodes([1]), 1)] {
            let arena = builder.size(16 * MIB).create().unwrap();
            assert!(is_on(&arena.alloc(arena.capacity()).unwrap(), node));
        }
    });
}

#[test]
#[ignore = "needs the guest"]
fn an_rdma_read_lands_in_a_block_that_another_process_reads() {
    const LEN: usize = 600_000;
    alone(|| {
        let (_folder, builder) = named();
        let mut reader = Child::start(|line| {
            let handle = Handle::from_bytes(line.receive());
            let block = builder.open().unwrap().claim(handle).unwrap();
            assert_filled(&block, 9);
            assert_eq!(block.offset(), usize::from_le_bytes(line.receive()));
        });
        let arena = builder.size(32 * MIB).create().unwrap();
        let domain = Domain::builder(Verbs::open_first().unwrap()).budget(4 * MIB).build().unwrap();
        let (mut near, _far) = QueuePair::pair(domain.registrar()).unwrap();
        let mut source = pattern(9, LEN);
        let start = std::ptr::NonNull::from(&mut source[0]);
        // SAFETY: `source` outlives the registration, and the peer only reads.
        let remote = unsafe { domain.register_raw(start, LEN, Access::REMOTE_READ) }.unwrap();
        let from = Remote::new(start.addr().get() as u64, remote.regions()[0].key().rkey());

        let (attachment, block) = (arena.attach(&domain).unwrap(), arena.alloc(LEN).unwrap());
        let bytes = attachment.hold(&block).unwrap();
        // SAFETY: the block is ours, and nothing refers to its bytes until the completion.
        unsafe { near.read(1, Local::new(bytes.as_ptr(), LEN, bytes.key()), from) }.unwrap();
        near.wait().unwrap();
        let offset = block.offset();
        reader.line.send(&[&block.export().to_bytes()[..], &offset.to_le_bytes()].concat());
        reader.join();
    });
}
