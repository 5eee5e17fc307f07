//! The structs and constants of libibverbs that queue pairs need.

use std::ffi::{c_int, c_void};

#[cfg(test)]
use crate::testkit::assert_c_values;

/// Defines structs and constants, and a test that compares each with the real header. A field's
/// name is the header's; one in brackets only fills space.
macro_rules! from_header {
    (
        $(const $constant:ident: $constant_type:ty = $value:expr;)*
        $(struct $name:ident = $c_name:literal $(, $whole:ident)? {
            $($([$filler:ident: $filler_type:ty])? $field:ident $(= $path:literal)?: $type:ty,)*
            $(..$rest:ty)?
        })*
    ) => {
        $(pub(super) const $constant: $constant_type = $value;)*
        $(
            #[derive(Default)]
            #[repr(C)]
            pub(super) struct $name {
                $($(pub(super) $filler: $filler_type,)? pub(super) $field: $type,)*
                $(pub(super) _rest: $rest,)?
            }
        )*

        #[test]
        fn layouts_match_the_header() {
            let mut values = vec![$((stringify!($constant).to_owned(), $constant as usize)),*];
            $(
                $(values.push((format!("{}(struct {})", stringify!($whole), $c_name), size_of::<$name>()));)?
                $(
                    let field = [$($path,)? stringify!($field)][0];
                    let member = format!("((struct {}*)0)->{field}", $c_name);
                    values.push((format!("sizeof({member})"), size_of::<$type>()));
                    let offset = format!("offsetof(struct {}, {field})", $c_name);
                    values.push((offset, std::mem::offset_of!($name, $field)));
                )*
            )*
            let values: Vec<_> = values.iter().map(|(text, value)| (&**text, *value)).collect();
            assert_c_values("infiniband/verbs.h", &values);
        }
    };
}

pub(super) type Opaque = *mut c_void;
type Post<W> = unsafe extern "C" fn(*mut Qp, *const W, *mut *const W) -> c_int;

from_header! {
    const IBV_QPT_RC: u32 = 2;
    const IBV_QPS_INIT: u32 = 1;
    const IBV_QPS_RTR: u32 = 2;
    const IBV_QPS_RTS: u32 = 3;
    const IBV_PORT_ACTIVE: u32 = 4;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_ACCESS_REMOTE_WRITE: u32 = 2;
    const IBV_ACCESS_REMOTE_READ: u32 = 4;
    const IBV_WR_RDMA_WRITE: u32 = 0;
    const IBV_WR_SEND: u32 = 2;
    const IBV_WR_RDMA_READ: u32 = 4;
    const IBV_WC_SUCCESS: u32 = 0;
    const IBV_QP_STATE: c_int = 1;
    const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    const IBV_QP_PORT: c_int = 1 << 5;
    const IBV_QP_AV: c_int = 1 << 7;
    const IBV_QP_PATH_MTU: c_int = 1 << 8;
    const IBV_QP_TIMEOUT: c_int = 1 << 9;
    const IBV_QP_RETRY_CNT: c_int = 1 << 10;
    const IBV_QP_RNR_RETRY: c_int = 1 << 11;
    const IBV_QP_RQ_PSN: c_int = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    const IBV_QP_SQ_PSN: c_int = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    const IBV_QP_DEST_QPN: c_int = 1 << 20;

    // The header's functions for the data path are inline, and call through this table.
    struct Context = "ibv_context" {
        [_before: [usize; 12]] poll_cq = "ops.poll_cq": Option<unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int>,
        [_between: [usize; 13]] post_send = "ops.post_send": Option<Post<SendWr>>,
        post_recv = "ops.post_recv": Option<Post<RecvWr>>,
    }
    struct Qp = "ibv_qp" {
        [_before: [u32; 13]] qp_num: u32,
    }
    struct PortAttr = "ibv_port_attr" {
        state: u32,
        [_max_mtu: u32] active_mtu: u32,
        gid_tbl_len: c_int,
        [_before_lid: [u16; 9]] lid: u16,
        [_after_lid: [u8; 10]] link_layer: u8,
        // The exported `ibv_query_port` fills the struct's first version, which ends here.
        ..[u8; 17]
    }
    struct QpInitAttr = "ibv_qp_init_attr", sizeof {
        [_context: usize] send_cq: Opaque,
        recv_cq: Opaque,
        [_srq: usize] max_send_wr = "cap.max_send_wr": u32,
        max_recv_wr = "cap.max_recv_wr": u32,
        max_send_sge = "cap.max_send_sge": u32,
        max_recv_sge = "cap.max_recv_sge": u32,
        [_inline: u32] qp_type: u32,
        sq_sig_all: c_int,
    }
    struct QpAttr = "ibv_qp_attr", sizeof {
        qp_state: u32,
        [_current: u32] path_mtu: u32,
        [_numbers: [u32; 4]] dest_qp_num: u32,
        qp_access_flags: u32,
        [_cap: [u32; 5]] dgid = "ah_attr.grh.dgid": [u8; 16],
        [_flow: u32] sgid_index = "ah_attr.grh.sgid_index": u8,
        hop_limit = "ah_attr.grh.hop_limit": u8,
        [_class: u16] dlid = "ah_attr.dlid": u16,
        [_level: [u8; 3]] is_global = "ah_attr.is_global": u8,
        path_port = "ah_attr.port_num": u8,
        [_alternate: [u16; 19]] max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        ..u64
    }
    struct Sge = "ibv_sge", sizeof {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    struct SendWr = "ibv_send_wr", sizeof {
        wr_id: u64,
        [_next: usize] sg_list: *const Sge,
        num_sge: c_int,
        opcode: u32,
        [_flags: u64] remote_addr = "wr.rdma.remote_addr": u64,
        rkey = "wr.rdma.rkey": u32,
        ..[u64; 9]
    }
    struct RecvWr = "ibv_recv_wr", sizeof {
        wr_id: u64,
        [_next: usize] sg_list: *const Sge,
        num_sge: c_int,
    }
    struct Wc = "ibv_wc", sizeof {
        wr_id: u64,
        status: u32,
        [_opcode: [u32; 2]] byte_len: u32,
        ..[u64; 3]
    }
}
