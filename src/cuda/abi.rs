//! CUDA's constants and structs, and what its errors are called.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::CStr;

use crate::error::Error;
use crate::os::abi::{c_constants, c_structs};

c_constants! {
    u32 {
        CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2, cudaMemoryTypeUnregistered = 0, cudaMemoryTypeHost = 1,
        cudaMemoryTypeDevice = 2, cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2, cudaMemcpyDeviceToDevice = 3,
        cudaMemcpyDefault = 4, CU_MEM_ALLOCATION_TYPE_PINNED = 1, CU_MEM_LOCATION_TYPE_DEVICE = 1,
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
        CU_MEM_ACCESS_FLAGS_PROT_NONE = 0, CU_GET_PROC_ADDRESS_SUCCESS = 0, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND = 1,
        CU_EVENT_DISABLE_TIMING = 2, CU_IPC_HANDLE_SIZE = 64,

        CU_POINTER_ATTRIBUTE_CONTEXT = 1, CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
        CU_POINTER_ATTRIBUTE_HOST_POINTER = 4, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6, CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
        CU_POINTER_ATTRIBUTE_IS_MANAGED = 8, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12, CU_POINTER_ATTRIBUTE_MAPPED = 13,
        CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE = 15,

        CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
        CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY = 19, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
        CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41,
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
        CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED = 99, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    }
}

c_structs! {
    CUmemLocation { r#type: u32, id: i32, }
    CUmemAllocationProp { r#type: u32, requestedHandleTypes: u32, location: CUmemLocation, win32HandleMetaData: usize, allocFlags: u64, }
    CUmemAccessDesc { location: CUmemLocation, flags: u32, }
    cudaPointerAttributes { r#type: u32, device: i32, devicePointer: u64, hostPointer: u64, }
}

/// `cudaDeviceProp`, whose layout changes with the major version. It starts with the name.
pub struct DeviceProp {
    pub size: usize,
    /// The offsets of the `int`s in `DEVICE_PROP_ATTRIBUTES`.
    pub offsets: [usize; 9],
}

pub const DEVICE_PROP_UUID: usize = 256;
pub const DEVICE_PROP_TOTAL_MEMORY: usize = 288;
/// Fields, and the attributes that they repeat.
pub const DEVICE_PROP_ATTRIBUTES: [(&str, u32); 9] = [
    ("warpSize", CU_DEVICE_ATTRIBUTE_WARP_SIZE),
    ("major", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
    ("multiProcessorCount", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
    ("canMapHostMemory", CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY),
    ("pciBusID", CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
    ("pciDeviceID", CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID),
    ("pciDomainID", CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
    ("unifiedAddressing", CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING),
    ("gpuDirectRDMASupported", CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
];
pub const DEVICE_PROP_12: DeviceProp =
    DeviceProp { size: 1032, offsets: [308, 360, 388, 400, 584, 588, 592, 604, 748] };
pub const DEVICE_PROP_13: DeviceProp =
    DeviceProp { size: 1008, offsets: [308, 360, 384, 392, 568, 572, 576, 588, 724] };

/// An error's number, its names in the driver and in the runtime, and its words.
pub struct Code(pub i32, pub &'static CStr, pub &'static CStr, pub &'static CStr);

macro_rules! codes {
    ($($name:ident = $number:literal, $driver:literal, $runtime:literal, $words:literal;)+) => {
        $(
            /// As an `Error`'s errno.
            #[allow(dead_code)]
            pub const $name: i32 = -$number;
        )+
        pub const CODES: &[Code] = &[$(Code($number, $driver, $runtime, $words),)+];
    };
}

codes! {
    SUCCESS = 0, c"CUDA_SUCCESS", c"cudaSuccess", c"no error";
    INVALID_VALUE = 1, c"CUDA_ERROR_INVALID_VALUE", c"cudaErrorInvalidValue", c"invalid argument";
    OUT_OF_MEMORY = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"cudaErrorMemoryAllocation", c"out of memory";
    NOT_INITIALIZED = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"cudaErrorInitializationError", c"initialization error";
    NO_DEVICE = 100, c"CUDA_ERROR_NO_DEVICE", c"cudaErrorNoDevice", c"there is no GPU";
    INVALID_DEVICE = 101, c"CUDA_ERROR_INVALID_DEVICE", c"cudaErrorInvalidDevice", c"invalid device ordinal";
    INVALID_CONTEXT = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"cudaErrorDeviceUninitialized", c"invalid device context";
    NO_KERNELS = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"cudaErrorNoKernelImageForDevice",
        c"softefa's stand-in for CUDA only holds memory, and runs no kernels";
    INVALID_HANDLE = 400, c"CUDA_ERROR_INVALID_HANDLE", c"cudaErrorInvalidResourceHandle", c"invalid resource handle";
    NOT_FOUND = 500, c"CUDA_ERROR_NOT_FOUND", c"cudaErrorSymbolNotFound", c"named symbol not found";
    ALREADY_REGISTERED = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"cudaErrorHostMemoryAlreadyRegistered",
        c"the host memory is registered already";
    NOT_REGISTERED = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"cudaErrorHostMemoryNotRegistered",
        c"the host memory is not registered";
    NOT_SUPPORTED = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"cudaErrorNotSupported", c"operation not supported";
    UNKNOWN = 999, c"CUDA_ERROR_UNKNOWN", c"cudaErrorUnknown", c"unknown error";
}

/// CUDA's number for one of the errors above, or for an errno.
pub fn number_of(error: &Error) -> i32 {
    -match error.errno {
        own @ ..0 => own,
        libc::EINVAL | libc::EFAULT => INVALID_VALUE,
        libc::ENOMEM | libc::EMFILE => OUT_OF_MEMORY,
        libc::EBADF => NOT_INITIALIZED,
        _ => UNKNOWN,
    }
}

#[cfg(test)]
mod tests {
    use super::{
        CODES, CONSTANTS, Code, DEVICE_PROP_12, DEVICE_PROP_13, DEVICE_PROP_ATTRIBUTES,
        DEVICE_PROP_TOTAL_MEMORY, DEVICE_PROP_UUID, FIELDS,
    };

    /// `make test-gpu` fetches them, and runs this once for each major version.
    #[test]
    #[ignore = "it needs NVIDIA's headers in CUDA_HEADERS"]
    fn the_abi_matches_nvidias_headers() {
        let mut claims = Vec::from_iter(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
        for Code(number, driver, runtime, _) in CODES {
            claims.extend([driver, runtime].map(|name| format!("{} == {number}", name.to_string_lossy())));
        }
        for (name, field, offset, size) in FIELDS {
            let (name, field) = (
                if name.starts_with("cuda") { format!("struct {name}") } else { name.to_string() },
                field.trim_start_matches("r#"),
            );
            claims.push(format!(
                "offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}"
            ));
        }
        for (major, layout) in [(12, DEVICE_PROP_12), (13, DEVICE_PROP_13)] {
            let fields = DEVICE_PROP_ATTRIBUTES.map(|(field, _)| field).into_iter().zip(layout.offsets);
            let fields = fields.chain([
                ("name", 0),
                ("uuid", DEVICE_PROP_UUID),
                ("totalGlobalMem", DEVICE_PROP_TOTAL_MEMORY),
            ]);
            let fields =
                fields.map(|(field, at)| format!("offsetof(struct cudaDeviceProp, {field}) == {at}"));
            let whole = format!("sizeof(struct cudaDeviceProp) == {}", layout.size);
            claims.extend(
                fields.chain([whole]).map(|claim| format!("CUDA_VERSION / 1000 != {major} || {claim}")),
            );
        }
        let checks =
            String::from_iter(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
        let source =
            format!("#include <stddef.h>\n#include <cuda.h>\n#include <cuda_runtime_api.h>\n{checks}");
        assert!(crate::os::abi::compiles(&source, std::env::var_os("CUDA_HEADERS")));
    }
}
