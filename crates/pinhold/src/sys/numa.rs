//! Placing pages on NUMA nodes.

use std::io;
use std::ptr::NonNull;

use super::check;

/// Where pages come from.
#[derive(Clone, Copy)]
pub(crate) enum Policy<'a> {
    /// From this node while it has memory.
    Prefer(u32),
    /// From this node or not at all.
    Bind(u32),
    /// From these nodes in turn.
    Interleave(&'a [u32]),
}

/// Gives the calling thread the default policy, unless it has that already.
pub(crate) fn reset_thread_policy() {
    let (mut policy, null) = (libc::MPOL_DEFAULT, 0usize);
    // SAFETY: the calls concern only this thread, and write nothing but `policy`.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, null, null, null, null);
        if policy != libc::MPOL_DEFAULT {
            libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_DEFAULT, null, null);
        }
    }
}

/// Sets the policy for the pages of a mapped range that are not present yet.
pub(crate) fn place(start: NonNull<u8>, len: usize, policy: Policy<'_>) -> io::Result<()> {
    let (mode, nodes) = match &policy {
        Policy::Prefer(node) => (libc::MPOL_PREFERRED, std::slice::from_ref(node)),
        Policy::Bind(node) => (libc::MPOL_BIND, std::slice::from_ref(node)),
        Policy::Interleave(nodes) => (libc::MPOL_INTERLEAVE, *nodes),
    };
    let mut mask = [0u64; 16];
    for &node in nodes {
        let word = mask.get_mut(node as usize / 64).ok_or(io::ErrorKind::InvalidInput)?;
        *word |= 1 << (node % 64);
    }
    // The kernel reads one bit fewer than it is told.
    let bits = mask.len() * 64 + 1;
    // SAFETY: `mask` holds the bits that the kernel reads, and a policy changes no contents.
    let result = unsafe {
        libc::syscall(libc::SYS_mbind, start.as_ptr(), len, mode, mask.as_ptr(), bits, 0)
    };
    check(result).map(drop)
}
