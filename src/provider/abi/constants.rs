//! libfabric's constants.

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Each group says the first version whose headers define it.
macro_rules! constants {
    ($(since $major:literal, $minor:literal: $type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub const CONSTANTS: &[(u32, &str, i64)] = &[$($((version($major, $minor), stringify!($name), $name as i64),)+)+];
    };
}

constants! {
    since 1, 20: u64 { FI_MR_DMABUF = 1 << 40, }
    since 1, 17: u64 {
        FI_MSG = 1 << 1, FI_RMA = 1 << 2, FI_TAGGED = 1 << 3, FI_ATOMIC = 1 << 4, FI_READ = 1 << 8,
        FI_WRITE = 1 << 9, FI_RECV = 1 << 10, FI_SEND = 1 << 11, FI_REMOTE_READ = 1 << 12,
        FI_REMOTE_WRITE = 1 << 13, FI_MULTI_RECV = 1 << 16, FI_REMOTE_CQ_DATA = 1 << 17, FI_MORE = 1 << 18,
        FI_PEEK = 1 << 19, FI_COMPLETION = 1 << 24, FI_INJECT = 1 << 25, FI_INJECT_COMPLETE = 1 << 26,
        FI_TRANSMIT_COMPLETE = 1 << 27, FI_DELIVERY_COMPLETE = 1 << 28, FI_AFFINITY = 1 << 29,
        FI_LOCAL_COMM = 1 << 51, FI_REMOTE_COMM = 1 << 52, FI_PROV_ATTR_ONLY = 1 << 54, FI_SOURCE = 1 << 57,
        FI_DIRECTED_RECV = 1 << 59, FI_CLAIM = 1 << 59, FI_DISCARD = 1 << 58,
        FI_SELECTIVE_COMPLETION = 1 << 59, FI_SYMMETRIC = 1 << 59, FI_SYNC_ERR = 1 << 58,
        FI_FETCH_ATOMIC = 1 << 58, FI_COMPARE_ATOMIC = 1 << 59, FI_MSG_PREFIX = 1 << 58,
        FI_RX_CQ_DATA = 1 << 56, FI_LOCAL_MR = 1 << 55, FI_CONTEXT2 = 1 << 52, FI_ORDER_SAS = 1 << 8,
        FI_ORDER_ATOMIC_RAR = 1 << 36, FI_ORDER_ATOMIC_RAW = 1 << 37, FI_ORDER_ATOMIC_WAR = 1 << 38,
        FI_ORDER_ATOMIC_WAW = 1 << 39, FI_ADDR_UNSPEC = u64::MAX, FI_ADDR_NOTAVAIL = u64::MAX,
        FI_MULTICAST = 1 << 5, FI_FENCE = 1 << 21, FI_HMEM_DEVICE_ONLY = 1 << 46, FI_HMEM = 1 << 47,
        FI_SOURCE_ERR = 1 << 50,
        FI_RMA_EVENT = 1 << 56, FI_NAMED_RX_CTX = 1 << 58,
    }
    since 1, 17: i32 {
        FI_MR_BASIC = 1 << 0, FI_MR_SCALABLE = 1 << 1, FI_MR_LOCAL = 1 << 2, FI_MR_HMEM = 1 << 10,
        FI_MR_VIRT_ADDR = 1 << 4,
        FI_MR_ALLOCATED = 1 << 5, FI_MR_PROV_KEY = 1 << 6, FI_ETOOSMALL = 257, FI_EOPBADSTATE = 258,
        FI_EAVAIL = 259, FI_EBADFLAGS = 260,  FI_ENOCQ = 263, FI_ETRUNC = 265,
         FI_ENORX = 269, FI_GETOPSFLAG = 2, FI_SETOPSFLAG = 3, FI_GETWAIT = 5, FI_ENABLE = 6,
        FI_DUP = 15, FI_GETWAITOBJ = 16, FI_OPT_ENDPOINT = 0, FI_OPT_MIN_MULTI_RECV = 0,
        FI_OPT_FI_HMEM_P2P = 8, FI_HMEM_P2P_ENABLED = 0, FI_HMEM_P2P_REQUIRED = 1, FI_HMEM_P2P_PREFERRED = 2,
        FI_HMEM_P2P_DISABLED = 3,
        FI_OPT_EFA_RNR_RETRY = -(0xefa << 16),
    }
    since 1, 17: u32 {
        FI_ADDR_EFA = 12, FI_PROTO_EFA = 20, FI_AV_TABLE = 2, FI_PROGRESS_AUTO = 1, FI_PROGRESS_MANUAL = 2,
        FI_THREAD_SAFE = 1, FI_THREAD_DOMAIN = 3, FI_RM_DISABLED = 1, FI_RM_ENABLED = 2, FI_EP_DGRAM = 2,
        FI_EP_RDM = 3, FI_BUS_PCI = 1, FI_LINK_UP = 2, FI_PARAM_STRING = 0, FI_LOG_CORE = 0,
        FI_LOG_WARN = 0, FI_LOG_INFO = 2, FI_LOG_DEBUG = 3, FI_HMEM_SYSTEM = 0, FI_HMEM_CUDA = 1,
        FI_CNTR_EVENTS_COMP = 0,
        FI_CQ_COND_THRESHOLD = 1, FI_WAIT_NONE = 0, FI_WAIT_UNSPEC = 1, FI_WAIT_FD = 3, FI_WAIT_YIELD = 5,
        FI_CQ_FORMAT_UNSPEC = 0, FI_CQ_FORMAT_CONTEXT = 1, FI_CQ_FORMAT_MSG = 2, FI_CQ_FORMAT_DATA = 3,
        FI_CQ_FORMAT_TAGGED = 4, FI_INT8 = 0, FI_UINT8 = 1, FI_INT16 = 2, FI_UINT16 = 3, FI_INT32 = 4,
        FI_UINT32 = 5, FI_INT64 = 6, FI_UINT64 = 7, FI_INT128 = 14, FI_UINT128 = 15, FI_FLOAT = 8, FI_DOUBLE = 9, FI_FLOAT_COMPLEX = 10,
        FI_MIN = 0, FI_MAX = 1,
        FI_SUM = 2, FI_PROD = 3, FI_LOR = 4, FI_LAND = 5, FI_BOR = 6, FI_BAND = 7, FI_LXOR = 8, FI_BXOR = 9,
        FI_ATOMIC_READ = 10, FI_ATOMIC_WRITE = 11, FI_CSWAP = 12, FI_CSWAP_NE = 13, FI_CSWAP_LE = 14,
        FI_CSWAP_LT = 15, FI_CSWAP_GE = 16, FI_CSWAP_GT = 17, FI_MSWAP = 18,
        FI_THREAD_COMPLETION = 4, FI_WAIT_SET = 2, FI_WAIT_POLLFD = 6,
    }
    since 1, 17: usize {
        FI_CLASS_FABRIC = 1, FI_CLASS_DOMAIN = 2, FI_CLASS_EP = 3, FI_CLASS_AV = 11, FI_CLASS_MR = 12,
        FI_CLASS_EQ = 13, FI_CLASS_CQ = 14, FI_CLASS_CNTR = 15, FI_CLASS_WAIT = 16,
        FI_CLASS_POLL = 17, FI_CLASS_NIC = 20,
    }
    since 2, 6: i32 {
        FI_OPT_CUDA_API_PERMITTED = 10, FI_OPT_SHARED_MEMORY_PERMITTED = 11, FI_OPT_MAX_MSG_SIZE = 12,
        FI_OPT_INJECT_ATOMIC_SIZE = 19, FI_OPT_EFA_EMULATED_READ = FI_OPT_EFA_RNR_RETRY + 1,
        FI_OPT_EFA_EMULATED_WRITE = FI_OPT_EFA_RNR_RETRY + 2,
        FI_OPT_EFA_EMULATED_ATOMICS = FI_OPT_EFA_RNR_RETRY + 3,
        FI_OPT_EFA_USE_DEVICE_RDMA = FI_OPT_EFA_RNR_RETRY + 4,
        FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES = FI_OPT_EFA_RNR_RETRY + 5,
        FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES = FI_OPT_EFA_RNR_RETRY + 6,
        FI_OPT_EFA_HOMOGENEOUS_PEERS = FI_OPT_EFA_RNR_RETRY + 7,
        FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV = FI_OPT_EFA_RNR_RETRY + 8,
    }
}
