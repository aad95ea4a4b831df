//! libfabric's structs. One that grew after 1.17 is declared as far as it went then.

use std::ffi::{c_char, c_void};

use static_assertions::const_assert_eq;

pub use crate::os::abi::Entry;
use crate::os::abi::c_structs;

c_structs! {
    fid { fclass: usize, context: *mut c_void, ops: *const fi_ops, }
    fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32, }
    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr, }
    fid_av { fid: fid, ops: *const fi_ops_av, }
    fid_cq { fid: fid, ops: *const fi_ops_cq, }
    fid_cntr { fid: fid, ops: *const fi_ops_cntr, }
    fid_eq { fid: fid, ops: *const fi_ops_eq, }
    fid_wait { fid: fid, ops: *const fi_ops_wait, }
    fid_poll { fid: fid, ops: *const fi_ops_poll, }
    fid_mr { fid: fid, mem_desc: usize, key: u64, }
    fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma,
        tagged: *const fi_ops_tagged, atomic: *const fi_ops_atomic, collective: *const fi_ops_collective,
    }
    fid_nic {
        fid: fid, device_attr: *mut fi_device_attr, bus_attr: *mut fi_bus_attr, link_attr: *mut fi_link_attr,
        prov_attr: *mut c_void,
    }

    fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: *const c_char, getinfo: Entry, fabric: Entry,
        cleanup: Entry,
    }
    fi_ops { size: usize, close: Entry, bind: Entry, control: Entry, ops_open: Entry, tostr: Entry, ops_set: Entry, }
    fi_ops_fabric {
        size: usize, domain: Entry, passive_ep: Entry, eq_open: Entry, wait_open: Entry, trywait: Entry, domain2: Entry,
    }
    fi_ops_domain {
        size: usize, av_open: Entry, cq_open: Entry, endpoint: Entry, scalable_ep: Entry, cntr_open: Entry,
        poll_open: Entry, stx_ctx: Entry, srx_ctx: Entry, query_atomic: Entry, query_collective: Entry,
        endpoint2: Entry,
    }
    fi_ops_wait { size: usize, wait: Entry, }
    fi_ops_poll { size: usize, poll: Entry, poll_add: Entry, poll_del: Entry, }
    fi_ops_mr { size: usize, reg: Entry, regv: Entry, regattr: Entry, }
    fi_ops_av {
        size: usize, insert: Entry, insertsvc: Entry, insertsym: Entry, remove: Entry, lookup: Entry, straddr: Entry,
        av_set: Entry,
    }
    fi_ops_cq {
        size: usize, read: Entry, readfrom: Entry, readerr: Entry, sread: Entry, sreadfrom: Entry, signal: Entry,
        strerror: Entry,
    }
    fi_ops_cntr {
        size: usize, read: Entry, readerr: Entry, add: Entry, set: Entry, wait: Entry, adderr: Entry, seterr: Entry,
    }
    fi_ops_eq { size: usize, read: Entry, readerr: Entry, write: Entry, sread: Entry, strerror: Entry, }
    fi_ops_ep {
        size: usize, cancel: Entry, getopt: Entry, setopt: Entry, tx_ctx: Entry, rx_ctx: Entry, rx_size_left: Entry,
        tx_size_left: Entry,
    }
    fi_ops_cm {
        size: usize, setname: Entry, getname: Entry, getpeer: Entry, connect: Entry, listen: Entry, accept: Entry,
        reject: Entry, shutdown: Entry, join: Entry,
    }
    fi_ops_msg {
        size: usize, recv: Entry, recvv: Entry, recvmsg: Entry, send: Entry, sendv: Entry, sendmsg: Entry,
        inject: Entry, senddata: Entry, injectdata: Entry,
    }
    fi_ops_tagged {
        size: usize, recv: Entry, recvv: Entry, recvmsg: Entry, send: Entry, sendv: Entry, sendmsg: Entry,
        inject: Entry, senddata: Entry, injectdata: Entry,
    }
    fi_ops_rma {
        size: usize, read: Entry, readv: Entry, readmsg: Entry, write: Entry, writev: Entry, writemsg: Entry,
        inject: Entry, writedata: Entry, injectdata: Entry,
    }
    fi_ops_atomic {
        size: usize, write: Entry, writev: Entry, writemsg: Entry, inject: Entry, readwrite: Entry, readwritev: Entry,
        readwritemsg: Entry, compwrite: Entry, compwritev: Entry, compwritemsg: Entry, writevalid: Entry,
        readwritevalid: Entry, compwritevalid: Entry,
    }
    fi_ops_collective {
        size: usize, barrier: Entry, broadcast: Entry, alltoall: Entry, allreduce: Entry, allgather: Entry,
        reduce_scatter: Entry, reduce: Entry, scatter: Entry, gather: Entry, msg: Entry, barrier2: Entry,
    }

    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: *mut c_void, dest_addr: *mut c_void, handle: *mut fid, tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize, size: usize,
        iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, total_buffered_recv: usize,
        size: usize, iov_limit: usize,
    }
    fi_ep_attr {
        r#type: u32, protocol: u32, protocol_version: u32, max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize, mem_tag_format: u64,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, auth_key_size: usize, auth_key: *mut u8,
    }
    fi_domain_attr {
        domain: *mut fid, name: *mut c_char, threading: u32, control_progress: u32, data_progress: u32,
        resource_mgmt: u32, av_type: u32, mr_mode: i32, mr_key_size: usize, cq_data_size: usize, cq_cnt: usize,
        ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: *mut u8, auth_key_size: usize, max_err_data: usize, mr_cnt: usize, tclass: u32,
    }
    fi_fabric_attr { fabric: *mut fid, name: *mut c_char, prov_name: *mut c_char, prov_version: u32, api_version: u32, }
    fi_device_attr {
        name: *mut c_char, device_id: *mut c_char, device_version: *mut c_char, vendor_id: *mut c_char,
        driver: *mut c_char, firmware: *mut c_char,
    }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8, }
    fi_bus_attr { bus_type: u32, attr: fi_pci_attr, }
    fi_link_attr { address: *mut c_char, mtu: usize, speed: usize, state: u32, network_type: *mut c_char, }

    fi_av_attr {
        r#type: u32, rx_ctx_bits: i32, count: usize, ep_per_node: usize, name: *const c_char, map_addr: *mut c_void,
        flags: u64,
    }
    fi_cq_attr { size: usize, flags: u64, format: u32, wait_obj: u32, signaling_vector: i32, wait_cond: u32, }
    fi_cntr_attr { events: u32, wait_obj: u32, wait_set: *mut fid, flags: u64, }
    fi_eq_attr { size: usize, flags: u64, wait_obj: u32, signaling_vector: i32, wait_set: *mut fid, }
    fi_wait_attr { wait_obj: u32, flags: u64, }
    fi_wait_pollfd { change_index: u64, nfds: usize, fd: *mut libc::pollfd, }
    fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64, context: *mut c_void,
        auth_key_size: usize, auth_key: *mut u8, iface: u32,
    }
    fi_atomic_attr { count: usize, size: usize, }

    /// The shorter formats are prefixes of this one.
    fi_cq_tagged_entry { op_context: usize, flags: u64, len: usize, buf: u64, data: u64, tag: u64, }
    fi_cq_err_entry {
        op_context: usize, flags: u64, len: usize, buf: u64, data: u64, tag: u64, olen: usize, err: i32,
        prov_errno: i32, err_data: *mut c_void, err_data_size: usize,
    }

    iovec { iov_base: *const u8, iov_len: usize, }
    fi_ioc { addr: *const u8, count: usize, }
    fi_rma_iov { addr: u64, len: usize, key: u64, }
    fi_rma_ioc { addr: u64, count: usize, key: u64, }
    fi_msg { msg_iov: *const iovec, desc: *const usize, iov_count: usize, addr: u64, context: usize, data: u64, }
    fi_msg_tagged {
        msg_iov: *const iovec, desc: *const usize, iov_count: usize, addr: u64, tag: u64, ignore: u64,
        context: usize, data: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *const usize, iov_count: usize, addr: u64, rma_iov: *const fi_rma_iov,
        rma_iov_count: usize, context: usize, data: u64,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *const usize, iov_count: usize, addr: u64, rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize, datatype: u32, op: u32, context: usize, data: u64,
    }
}

// Later versions add fields at these offsets.
pub const CQ_ERR_SRC_ADDR: usize = size_of::<fi_cq_err_entry>();
pub const DOMAIN_MAX_EP_AUTH_KEY: usize = size_of::<fi_domain_attr>();
pub const DOMAIN_MAX_GROUP_ID: usize = DOMAIN_MAX_EP_AUTH_KEY + 8;
pub const DOMAIN_MAX_CNTR_VALUE: usize = DOMAIN_MAX_EP_AUTH_KEY + 16;
pub const DOMAIN_MAX_ERR_CNTR_VALUE: usize = DOMAIN_MAX_EP_AUTH_KEY + 24;

const_assert_eq!(size_of::<fi_info>(), 120);
const_assert_eq!(size_of::<fi_domain_attr>(), 192);
const_assert_eq!(size_of::<fi_cq_err_entry>(), 80);
const_assert_eq!(size_of::<fi_ops_av>(), 64);
const_assert_eq!(size_of::<fid_ep>(), 80);
