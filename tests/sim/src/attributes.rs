//! The device's attributes, modeled on an H100. Features that the simulator lacks read as unsupported.

pub const CUDA_VERSION: i32 = 13000;
pub const MAX_THREADS_PER_BLOCK: i32 = 1024;
pub const MAX_BLOCK: [i32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [i32; 3] = [i32::MAX, 65535, 65535];
pub const WARP_SIZE: i32 = 32;
pub const MULTIPROCESSORS: i32 = 132;
pub const THREADS_PER_MULTIPROCESSOR: i32 = 2048;
pub const BLOCKS_PER_MULTIPROCESSOR: i32 = 32;
pub const SHARED_PER_BLOCK: i32 = 48 << 10;
pub const SHARED_PER_BLOCK_OPT_IN: i32 = 227 << 10;
pub const SHARED_PER_MULTIPROCESSOR: i32 = 228 << 10;
pub const SHARED_RESERVED_PER_BLOCK: i32 = 1 << 10;
pub const COMPUTE_CAPABILITY: (i32, i32) = (9, 0);

/// Returns the value of a `CUdevice_attribute`, or `None` if CUDA 13.0 does not define it.
pub fn get_attribute(attribute: u32, pci_bus: i32) -> Option<i32> {
    Some(match attribute {
        1 => MAX_THREADS_PER_BLOCK,
        2..=4 => MAX_BLOCK[attribute as usize - 2],
        5..=7 => MAX_GRID[attribute as usize - 5],
        8 => SHARED_PER_BLOCK,
        9 => 64 << 10, // constant memory
        10 => WARP_SIZE,
        11 => i32::MAX,   // pitch
        12 | 82 => 65536, // registers
        13 => 1_980_000,  // clock, kHz
        14 | 30 => 512,   // texture and surface alignment
        16 => MULTIPROCESSORS,
        33 => pci_bus,
        36 => 2_619_000, // memory clock, kHz
        37 => 5120,      // memory bus width
        38 => 50 << 20,  // L2 cache
        39 => THREADS_PER_MULTIPROCESSOR,
        40 => 3,  // copy engines
        51 => 32, // texture pitch alignment
        75 => COMPUTE_CAPABILITY.0,
        76 => COMPUTE_CAPABILITY.1,
        81 => SHARED_PER_MULTIPROCESSOR,
        87 => 2, // ratio of single to double precision performance
        97 => SHARED_PER_BLOCK_OPT_IN,
        106 => BLOCKS_PER_MULTIPROCESSOR,
        108 => 30 << 20,    // persisting L2 cache
        109 => 134_217_728, // access policy window
        111 => SHARED_RESERVED_PER_BLOCK,
        126 => 4,           // memory synchronization domains
        131 => -1,          // NUMA id
        139 => 0x2330_10de, // PCI device and vendor
        140 => 0x16c1_10de, // PCI subsystem

        // Texture and surface extents.
        21 | 22 | 56 | 70 => 131_072,
        23 | 57 => 65536,
        27 | 28 | 42 | 45 | 46 | 49 | 52 | 53 | 55 | 61 | 63 | 64 | 66 | 67 | 73 | 74 | 77 => 32768,
        24..=26 | 58..=60 => 16384,
        47 | 48 => 8192,
        29 | 43 | 62 | 65 => 2048,
        54 | 68 => 2046,
        69 => 1 << 28,
        71 => 65000,
        72 => 2_097_120,

        // Overlap, mapped memory, concurrent kernels, ECC, unified addressing, gather, priorities and L1 caches.
        15 | 19 | 31 | 32 | 41 | 44 | 78..=80 => 1,
        // Managed and registered memory, pre-emption, cooperative launch, pools, clusters and stream memory operations.
        83 | 89..=91 | 95 | 99 | 113 | 115 | 120 | 122 | 123 => 1,
        // Virtual memory, export by file descriptor, interprocess events, and virtual memory and pools on the host.
        102 | 103 | 119 | 125 | 141 | 142 | 144 | 145 => 1,

        _ if (1..=147).contains(&attribute) => 0,
        _ => return None,
    })
}
