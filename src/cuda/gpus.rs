//! The GPUs that a process sees.

use super::abi;
use crate::instance::PciAddress;
use crate::settings::Settings;

pub struct Gpu {
    /// Among those of its host, whichever are visible.
    pub number: u8,
    host: u8,
    pub name: String,
    pci_domain: u16,
    pci: PciAddress,
}

impl Gpu {
    /// As with CUDA, the list in `CUDA_VISIBLE_DEVICES` ends at its first mistake.
    pub fn visible(settings: &Settings) -> Vec<Self> {
        let numbers = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list
                .split(',')
                .map_while(|word| word.trim().parse().ok().filter(|number| *number < settings.gpus))
                .collect(),
            Err(_) => Vec::from_iter(0..settings.gpus),
        };
        let gpu = |number: u8| {
            let instance = settings.instance.as_ref();
            let pci = instance.and_then(|instance| instance.gpus().get(usize::from(number)).copied());
            let model = instance.and_then(|instance| instance.gpu.as_ref()).map_or("GPU", |gpu| &gpu.model);
            let (pci_domain, pci) = pci.map_or((0xefa0, PciAddress::new(1, number << 3)), |pci| (0, pci));
            Self {
                number,
                host: settings.host.unwrap_or(0),
                name: format!("softefa {model}"),
                pci_domain,
                pci,
            }
        };
        numbers.into_iter().map(gpu).collect()
    }

    pub fn bus_id(&self) -> String {
        format!("{:04X}:{:02X}:{:02X}.{}", self.pci_domain, self.pci.bus, self.pci.slot, self.pci.function)
    }

    pub fn uuid(&self) -> [u8; 16] {
        let mut uuid = *b"softefa GPU     ";
        (uuid[14], uuid[15]) = (self.host, self.number);
        uuid
    }

    /// Every model has compute capability 9.0, so that it may be registered by pointer too. What only kernels use is 0.
    pub fn attribute(&self, which: u32) -> i32 {
        match which {
            abi::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID => self.pci_domain.into(),
            abi::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => self.pci.bus.into(),
            abi::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID => self.pci.slot.into(),
            abi::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
            abi::CU_DEVICE_ATTRIBUTE_WARP_SIZE => 32,
            abi::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
            | abi::CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
            | abi::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
            | abi::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
            | abi::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            | abi::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
            | abi::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
            | abi::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED
            | abi::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS
            | abi::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => 1,
            _ => 0,
        }
    }
}
