//! The part of libfabric's interface that registering needs. Its calls are in the objects' own
//! tables, so nothing is loaded.

use std::ffi::{c_char, c_int, c_void};

use crate::registrar::access::Access;

pub(super) const CLASS_DOMAIN: usize = 2;
pub(super) const THREAD_SAFE: c_int = 1;

pub(super) const MR_BASIC: c_int = 1;
pub(super) const MR_RAW: c_int = 1 << 3;
pub(super) const MR_VIRT_ADDR: c_int = 1 << 4;
pub(super) const MR_PROV_KEY: c_int = 1 << 6;
pub(super) const MR_ENDPOINT: c_int = 1 << 9;

/// libfabric's own errors start here. Those below are `errno`s.
pub(super) const ERRNO_OFFSET: c_int = 256;
/// The answer to a requested key that is in use.
pub(super) const ENOKEY: c_int = 266;

const READ: u64 = 1 << 8;
const WRITE: u64 = 1 << 9;
const RECV: u64 = 1 << 10;
const SEND: u64 = 1 << 11;
const REMOTE_READ: u64 = 1 << 12;
const REMOTE_WRITE: u64 = 1 << 13;

/// libfabric names a local right by the operation, so the source of `fi_write` needs `FI_WRITE`.
/// An atomic operation needs both remote rights.
pub(super) fn access_flags(access: Access) -> u64 {
    let rights = [
        (Access::LOCAL_READ, SEND | WRITE),
        (Access::LOCAL_WRITE, RECV | READ),
        (Access::REMOTE_READ, REMOTE_READ),
        (Access::REMOTE_WRITE, REMOTE_WRITE),
        (Access::REMOTE_ATOMIC, REMOTE_READ | REMOTE_WRITE),
    ];
    rights.iter().filter(|(right, _)| access.contains(*right)).fold(0, |all, (_, it)| all | it)
}

/// `fid`, with which every object starts.
#[repr(C)]
pub(super) struct Fid {
    pub(super) class: usize,
    _context: *mut c_void,
    pub(super) ops: *const FidOps,
}

/// The start of `fi_ops`.
#[repr(C)]
pub(super) struct FidOps {
    _size: usize,
    pub(super) close: unsafe extern "C" fn(*mut Fid) -> c_int,
}

/// `fid_domain`.
#[repr(C)]
pub(super) struct FidDomain {
    pub(super) fid: Fid,
    _ops: *const c_void,
    pub(super) mr: *const MrOps,
}

/// The start of `fi_ops_mr`.
#[repr(C)]
pub(super) struct MrOps {
    _size: usize,
    pub(super) reg: unsafe extern "C" fn(
        domain: *mut Fid,
        start: *const u8,
        len: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        mr: *mut *mut FidMr,
        context: *mut c_void,
    ) -> c_int,
}

/// `fid_mr`.
#[repr(C)]
pub(super) struct FidMr {
    _fid: Fid,
    pub(super) desc: *mut c_void,
    pub(super) key: u64,
}

/// The start of `fi_info`.
#[repr(C)]
pub(super) struct FiInfo {
    _before: [usize; 12],
    pub(super) domain_attr: *const DomainAttr,
    pub(super) fabric_attr: *const FabricAttr,
}

/// The start of `fi_domain_attr`.
#[repr(C)]
pub(super) struct DomainAttr {
    _before: [usize; 2],
    pub(super) threading: c_int,
    _between: [c_int; 4],
    pub(super) mr_mode: c_int,
    pub(super) mr_key_size: usize,
}

/// The start of `fi_fabric_attr`.
#[repr(C)]
pub(super) struct FabricAttr {
    _before: [usize; 2],
    pub(super) prov_name: *const c_char,
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn layouts_match_the_header() {
        let flags = |access| access_flags(access) as usize;
        let local = "FI_SEND | FI_WRITE | FI_RECV | FI_READ";
        crate::testkit::assert_c_values(
            "rdma/fi_domain.h",
            &[
                ("offsetof(struct fid, fclass)", offset_of!(Fid, class)),
                ("offsetof(struct fid, ops)", offset_of!(Fid, ops)),
                ("offsetof(struct fi_ops, close)", offset_of!(FidOps, close)),
                ("offsetof(struct fid_domain, fid)", offset_of!(FidDomain, fid)),
                ("offsetof(struct fid_domain, mr)", offset_of!(FidDomain, mr)),
                ("offsetof(struct fi_ops_mr, reg)", offset_of!(MrOps, reg)),
                ("offsetof(struct fid_mr, fid)", offset_of!(FidMr, _fid)),
                ("offsetof(struct fid_mr, mem_desc)", offset_of!(FidMr, desc)),
                ("offsetof(struct fid_mr, key)", offset_of!(FidMr, key)),
                ("offsetof(struct fi_info, domain_attr)", offset_of!(FiInfo, domain_attr)),
                ("offsetof(struct fi_info, fabric_attr)", offset_of!(FiInfo, fabric_attr)),
                ("offsetof(struct fi_domain_attr, threading)", offset_of!(DomainAttr, threading)),
                ("offsetof(struct fi_domain_attr, mr_mode)", offset_of!(DomainAttr, mr_mode)),
                (
                    "offsetof(struct fi_domain_attr, mr_key_size)",
                    offset_of!(DomainAttr, mr_key_size),
                ),
                ("offsetof(struct fi_fabric_attr, prov_name)", offset_of!(FabricAttr, prov_name)),
                ("FI_CLASS_DOMAIN", CLASS_DOMAIN),
                ("FI_THREAD_SAFE", THREAD_SAFE as usize),
                ("FI_MR_BASIC", MR_BASIC as usize),
                ("FI_MR_RAW", MR_RAW as usize),
                ("FI_MR_VIRT_ADDR", MR_VIRT_ADDR as usize),
                ("FI_MR_PROV_KEY", MR_PROV_KEY as usize),
                ("FI_MR_ENDPOINT", MR_ENDPOINT as usize),
                ("FI_ERRNO_OFFSET", ERRNO_OFFSET as usize),
                ("FI_ENOKEY", ENOKEY as usize),
                ("FI_SEND | FI_WRITE", flags(Access::LOCAL_READ | Access::RELAXED_ORDERING)),
                (local, flags(Access::LOCAL_WRITE)),
                ("FI_SEND | FI_WRITE | FI_REMOTE_READ", flags(Access::REMOTE_READ)),
                (&format!("{local} | FI_REMOTE_WRITE"), flags(Access::REMOTE_WRITE)),
                (
                    &format!("{local} | FI_REMOTE_READ | FI_REMOTE_WRITE"),
                    flags(Access::REMOTE_ATOMIC),
                ),
            ],
        );
    }
}
