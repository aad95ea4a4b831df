//! The entry points. Each trusts its caller for what the manual of libibverbs requires: that objects are open and of
//! the right kind, and that buffers are valid.

mod context;
mod cq;
mod device;
mod handle;
mod object;
mod pd;
mod post;
mod qp;
mod words;

use std::ffi::{CStr, c_char};

use crate::os::abi::Entry;

macro_rules! functions {
    ($($module:ident: $($name:ident)+;)+) => {
        fn find(name: &[u8]) -> Entry {
            $($(if name == stringify!($name).as_bytes() {
                return $module::$name as Entry;
            })+)+
            std::ptr::null()
        }
    };
}

functions! {
    device: ibv_get_device_list ibv_free_device_list ibv_get_device_name ibv_get_device_index ibv_get_device_guid
        ibv_open_device ibv_close_device ibv_get_sysfs_path ibv_read_sysfs_file;
    context: ibv_query_device ibv_query_port ibv_query_port_speed ibv_query_gid ibv_query_gid_type _ibv_query_gid_ex
        _ibv_query_gid_table ibv_query_pkey ibv_get_pkey_index ibv_get_async_event efadv_query_device
        efadv_get_max_sq_depth efadv_get_max_rq_depth;
    pd: ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_reg_mr_iova ibv_reg_mr_iova2 ibv_reg_dmabuf_mr ibv_rereg_mr ibv_dereg_mr
        efadv_query_mr
        ibv_create_ah ibv_init_ah_from_wc ibv_create_ah_from_wc ibv_destroy_ah efadv_query_ah;
    cq: ibv_create_comp_channel ibv_destroy_comp_channel ibv_create_cq efadv_create_cq ibv_destroy_cq
        efadv_cq_from_ibv_cq_ex efadv_query_cq ibv_get_cq_event ibv_ack_cq_events;
    qp: ibv_create_qp efadv_create_driver_qp efadv_create_qp_ex ibv_destroy_qp ibv_qp_to_qp_ex efadv_qp_from_ibv_qp_ex
        ibv_modify_qp ibv_query_qp ibv_query_qp_data_in_order efadv_query_qp_wqs;
    words: ibv_wc_status_str ibv_port_state_str ibv_node_type_str ibv_event_type_str ibv_rate_to_mbps mbps_to_ibv_rate
        ibv_rate_to_mult mult_to_ibv_rate ibv_is_fork_initialized;
}

/// For the shims alone. These functions are not exported under their own names, lest a program that loads only the
/// provider get them in place of its libibverbs'.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softefa_verbs_function(name: *const c_char) -> Entry {
    // SAFETY: the caller's promise.
    find(unsafe { CStr::from_ptr(name) }.to_bytes())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_function_that_a_shim_passes_on_exists() {
        let tables = [include_str!("../shim/libibverbs.txt"), include_str!("../shim/libefa.txt")];
        let lines =
            tables.iter().flat_map(|table| table.lines()).map(|line| Vec::from_iter(line.split_whitespace()));
        let names = Vec::from_iter(
            lines.filter(|words| words.get(1) == Some(&"PASS_ON")).flat_map(|words| words[2..].to_vec()),
        );
        assert!(names.len() > 50);
        assert_eq!(names.into_iter().find(|name| super::find(name.as_bytes()).is_null()), None);
    }
}
