//! The structs and constants of libibverbs and libefa. Programs reach into them with inline code.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_int, c_void};

use crate::os::abi::{Entry, Text, c_constants, c_structs};

type Mutex = [u64; size_of::<libc::pthread_mutex_t>() / 8];
type Cond = [u64; size_of::<libc::pthread_cond_t>() / 8];
pub type ibv_gid = [u64; 2];

c_structs! {
    ibv_device {
        _ops: [Entry; 2], node_type: c_int, transport_type: c_int, name: Text<64>, dev_name: Text<64>,
        dev_path: Text<256>, ibdev_path: Text<256>,
    }
    ibv_context_ops {
        _compat_query_device: Entry, _compat_query_port: Entry, _compat_alloc_pd: Entry, _compat_dealloc_pd: Entry,
        _compat_reg_mr: Entry, _compat_rereg_mr: Entry, _compat_dereg_mr: Entry, alloc_mw: Entry, bind_mw: Entry,
        dealloc_mw: Entry, _compat_create_cq: Entry, poll_cq: Entry, req_notify_cq: Entry, _compat_cq_event: Entry,
        _compat_resize_cq: Entry, _compat_destroy_cq: Entry, _compat_create_srq: Entry, _compat_modify_srq: Entry,
        _compat_query_srq: Entry, _compat_destroy_srq: Entry, post_srq_recv: Entry, _compat_create_qp: Entry,
        _compat_query_qp: Entry, _compat_modify_qp: Entry, _compat_destroy_qp: Entry, post_send: Entry, post_recv: Entry,
        _compat_create_ah: Entry, _compat_destroy_ah: Entry, _compat_attach_mcast: Entry, _compat_detach_mcast: Entry,
        _compat_async_event: Entry,
    }
    ibv_context {
        device: *const ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: Mutex, abi_compat: usize,
    }
    /// It grows at its front, and this is as much of it as rdma-core 44 has.
    verbs_context {
        query_port: Entry, advise_mr: Entry, alloc_null_mr: Entry, read_counters: Entry,
        attach_counters_point_flow: Entry, create_counters: Entry, destroy_counters: Entry, reg_dm_mr: Entry,
        alloc_dm: Entry, free_dm: Entry, modify_flow_action_esp: Entry, destroy_flow_action: Entry,
        create_flow_action_esp: Entry, modify_qp_rate_limit: Entry, alloc_parent_domain: Entry, dealloc_td: Entry,
        alloc_td: Entry, modify_cq: Entry, post_srq_ops: Entry, destroy_rwq_ind_table: Entry, create_rwq_ind_table: Entry,
        destroy_wq: Entry, modify_wq: Entry, create_wq: Entry, query_rt_values: Entry, create_cq_ex: Entry, r#priv: Entry,
        query_device_ex: Entry, ibv_destroy_flow: Entry, ABI_placeholder2: Entry, ibv_create_flow: Entry,
        ABI_placeholder1: Entry, open_qp: Entry, create_qp_ex: Entry, get_srq_num: Entry, create_srq_ex: Entry,
        open_xrcd: Entry, close_xrcd: Entry, _ABI_placeholder3: u64, sz: usize, context: ibv_context,
    }
    ibv_device_attr {
        fw_ver: Text<64>, node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64, vendor_id: u32,
        vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32, device_cap_flags: u32, max_sge: u32,
        max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32, max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: u32, max_map_per_fmr: u32,
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32, max_msg_sz: u32,
        bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8, max_vl_num: u8,
        sm_sl: u8, subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, port_cap_flags2: u16,
    }
    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32, }
    ibv_pd { context: *mut ibv_context, handle: u32, }
    ibv_td { context: *mut ibv_context, }
    ibv_parent_domain_init_attr { pd: *mut ibv_pd, td: *mut ibv_td, comp_mask: u32, }
    ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32, rkey: u32,
    }
    ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    ibv_ah { context: *mut ibv_context, pd: *mut ibv_pd, handle: u32, }

    ibv_comp_channel { context: *mut ibv_context, fd: c_int, refcnt: c_int, }
    /// It starts as an `ibv_cq` does.
    ibv_cq_ex {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void, handle: u32, cqe: u32,
        mutex: Mutex, cond: Cond, comp_events_completed: u32, async_events_completed: u32, comp_mask: u32, status: u32,
        wr_id: u64, start_poll: Entry, next_poll: Entry, end_poll: Entry, read_opcode: Entry, read_vendor_err: Entry,
        read_byte_len: Entry, read_imm_data: Entry, read_qp_num: Entry, read_src_qp: Entry, read_wc_flags: Entry,
        read_slid: Entry, read_sl: Entry, read_dlid_path_bits: Entry, read_completion_ts: Entry, read_cvlan: Entry,
        read_flow_tag: Entry, read_tm_info: Entry, read_completion_wallclock_ns: Entry,
    }
    ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32, wc_flags: u64,
        comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32, src_qp: u32,
        wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }

    ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd, send_cq: *mut ibv_cq_ex,
        recv_cq: *mut ibv_cq_ex, srq: *mut c_void, handle: u32, qp_num: u32, state: u32, qp_type: u32, mutex: Mutex,
        cond: Cond, events_completed: u32,
    }
    ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32, wr_atomic_cmp_swp: Entry, wr_atomic_fetch_add: Entry,
        wr_bind_mw: Entry, wr_local_inv: Entry, wr_rdma_read: Entry, wr_rdma_write: Entry, wr_rdma_write_imm: Entry,
        wr_send: Entry, wr_send_imm: Entry, wr_send_inv: Entry, wr_send_tso: Entry, wr_set_ud_addr: Entry,
        wr_set_xrc_srqn: Entry, wr_set_inline_data: Entry, wr_set_inline_data_list: Entry, wr_set_sge: Entry,
        wr_set_sge_list: Entry, wr_start: Entry, wr_complete: Entry, wr_abort: Entry, wr_atomic_write: Entry,
        wr_flush: Entry,
    }
    ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq_ex, recv_cq: *mut ibv_cq_ex, srq: *mut c_void, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int,
    }
    ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq_ex, recv_cq: *mut ibv_cq_ex, srq: *mut c_void, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd, xrcd: *mut c_void, create_flags: u32,
        max_tso_header: u16, rwq_ind_tbl: *mut c_void, rx_hash_conf: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    ibv_sge { addr: u64, length: u32, lkey: u32, }
    ibv_data_buf { addr: *const u8, length: usize, }
    /// Its start. `wr` is an AH, and then a QP number below a qkey.
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *const ibv_sge, num_sge: u32, opcode: u32, send_flags: u32,
        imm_data: u32, wr: [u64; 4],
    }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *const ibv_sge, num_sge: u32, }

    efadv_device_attr {
        comp_mask: u64, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16, inline_buf_size: u16,
        inline_buf_size_ex: u16, device_caps: u32, max_rdma_size: u32,
    }
    efadv_ah_attr { comp_mask: u64, ahn: u16, reserved: [u8; 6], }
    efadv_mr_attr { comp_mask: u64, ic_id_validity: u16, recv_ic_id: u16, rdma_read_ic_id: u16, rdma_recv_ic_id: u16, }
    efadv_sq_depth_attr { comp_mask: u64, flags: u32, max_send_sge: u32, max_rdma_sge: u32, max_inline_data: u32, }
    efadv_rq_depth_attr { comp_mask: u64, max_recv_sge: u32, }
    efadv_qp_init_attr { comp_mask: u64, driver_qp_type: u32, flags: u16, sl: u8, reserved: u8, wr_flags: u64, }
    efadv_qp { comp_mask: u64, wr_set_processing_hints: Entry, }
    efadv_wq_attr {
        comp_mask: u64, buffer: *mut u8, entry_size: u32, num_entries: u32, doorbell: *mut u32, max_batch: u32, caps: u16,
        reserved: [u8; 2],
    }
    efadv_cq_init_attr { comp_mask: u64, wc_flags: u64, flags: u64, ext_mem_dmabuf: [u64; 4], }
    efadv_cq { comp_mask: u64, wc_read_sgid: Entry, wc_is_unsolicited: Entry, }
    efadv_cq_attr { comp_mask: u64, buffer: *mut u8, entry_size: u32, num_entries: u32, doorbell: *mut u32, }
}

/// Where `ibv_device_attr_ex` has the one field that EFA sets beyond `ibv_device_attr`.
pub const PHYS_PORT_CNT_EX: usize = 396;

c_constants! {
    c_int {
        IBV_NODE_UNSPECIFIED = 7, IBV_TRANSPORT_UNSPECIFIED = 4, IBV_FORK_UNNEEDED = 2, IBV_REREG_MR_ERR_CMD = -4,
        IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES = 2,
    }
    u32 {
        IBV_PORT_ACTIVE = 4, IBV_MTU_4096 = 5,
        IBV_ACCESS_ZERO_BASED = 1 << 5, IBV_ACCESS_HUGETLB = 1 << 7, IBV_ACCESS_OPTIONAL_RANGE = 0x3ff0_0000,
        IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT = 2,
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1, IBV_CQ_INIT_ATTR_MASK_PD = 2, IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1,
        IBV_WC_SUCCESS = 0, IBV_WC_LOC_LEN_ERR = 1, IBV_WC_LOC_QP_OP_ERR = 2, IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_BAD_RESP_ERR = 7, IBV_WC_REM_INV_REQ_ERR = 9, IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11, IBV_WC_RNR_RETRY_EXC_ERR = 13, IBV_WC_REM_INV_RD_REQ_ERR = 15, IBV_WC_REM_ABORT_ERR = 16,
        IBV_WC_RESP_TIMEOUT_ERR = 20,
        IBV_WC_SEND = 0, IBV_WC_RDMA_WRITE = 1, IBV_WC_RECV = 128, IBV_WC_RECV_RDMA_WITH_IMM = 129, IBV_WC_WITH_IMM = 2,
        IBV_QPT_UD = 4, IBV_QPT_DRIVER = 0xff, IBV_QP_INIT_ATTR_PD = 1, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        IBV_QP_STATE = 1, IBV_QP_CUR_STATE = 1 << 1, IBV_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2, IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5, IBV_QP_QKEY = 1 << 6, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_CAP = 1 << 19,
        IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8,
        IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS = 1, IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY = 2,
        EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1, EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 1 << 1,
        EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID = 1 << 2, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3,
        EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV = 1 << 4, EFADV_QP_DRIVER_TYPE_SRD = 0,
        EFADV_SQ_DEPTH_ATTR_INLINE_WRITE = 1,
    }
    u16 { EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV = 1, EFADV_QP_FLAGS_INLINE_WRITE = 2, }
    u64 {
        IBV_WC_EX_WITH_BYTE_LEN = 1, IBV_WC_EX_WITH_IMM = 1 << 1, IBV_WC_EX_WITH_QP_NUM = 1 << 2,
        IBV_WC_EX_WITH_SRC_QP = 1 << 3, IBV_WC_EX_WITH_SLID = 1 << 4, IBV_WC_EX_WITH_SL = 1 << 5,
        IBV_WC_EX_WITH_DLID_PATH_BITS = 1 << 6, IBV_WC_STANDARD_FLAGS = 0x7f,
        IBV_QP_EX_WITH_RDMA_WRITE = 1, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1, IBV_QP_EX_WITH_SEND = 1 << 2,
        IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3, IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
        EFADV_WC_EX_WITH_SGID = 1, EFADV_WC_EX_WITH_IS_UNSOLICITED = 2, EFADV_WR_EX_WITH_PROCESSING_HINTS = 1,
    }
}

#[cfg(test)]
mod tests {
    use super::{CONSTANTS, FIELDS, PHYS_PORT_CNT_EX, ibv_ah_attr, ibv_device_attr, ibv_qp_attr, ibv_wc};
    use crate::os::abi::compiles;

    /// What rdma-core has gained since release 44.
    const NEWER: &str = "DATA_IN_ORDER RDMA_WRITE_RECV CAPS_RDMA_WRITE UNSOLICITED INLINE_WRITE PROCESSING_HINTS wr_flush \
        inline_buf_size_ex efadv_mr_attr depth_attr efadv_qp efadv_wq_attr efadv_cq_attr efadv_cq_init_attr is_unsolicited";

    /// With `VERBS_HEADERS` set to the headers of release 65 or later, it checks what is newer too.
    #[test]
    fn the_abi_matches_the_installed_headers() {
        let mut claims =
            Vec::from_iter(CONSTANTS.iter().map(|(name, value)| format!("(long long)({name}) == {value}LL")));
        for (name, field, offset, size) in FIELDS {
            let field = field.trim_start_matches("r#");
            let grown =
                if *name == "verbs_context" { "offsetof(struct verbs_context, query_port)" } else { "0" };
            claims.push(format!("offsetof(struct {name}, {field}) - {grown} == {offset}"));
            claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
        claims.extend([
            format!("offsetof(struct ibv_device_attr_ex, phys_port_cnt_ex) == {PHYS_PORT_CNT_EX}"),
            "offsetof(struct ibv_send_wr, wr.ud.remote_qkey) == offsetof(struct ibv_send_wr, wr) + 12".into(),
            "offsetof(struct ibv_cq, async_events_completed) == offsetof(struct ibv_cq_ex, async_events_completed)".into(),
            format!("sizeof(struct ibv_wc) == {}", size_of::<ibv_wc>()),
            format!("sizeof(struct ibv_qp_attr) == {}", size_of::<ibv_qp_attr>()),
            format!("sizeof(struct ibv_ah_attr) == {}", size_of::<ibv_ah_attr>()),
            format!("sizeof(struct ibv_device_attr) == {}", size_of::<ibv_device_attr>()),
        ]);
        let headers = std::env::var_os("VERBS_HEADERS");
        claims
            .retain(|claim| headers.is_some() || !NEWER.split_whitespace().any(|name| claim.contains(name)));
        let asserts =
            String::from_iter(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
        assert!(compiles(&format!("#include <infiniband/efadv.h>\n{asserts}"), headers));
    }
}
