//! Allocations, pools and physical memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::abi::{Address, Handle};
use crate::error::{INVALID_DEVICE, INVALID_VALUE, Result, Status, require};
use crate::machine::{MemoryCharge, VISIBLE_DEVICES, get_device};
use crate::shared_memory::{ExportableFile, IpcFile, remap_to_reservation};
use crate::sync::lock;

/// `CU_MEM_ALLOCATION_TYPE_PINNED`.
pub const ALLOCATION_TYPE_PINNED: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub const HANDLE_TYPE_FD: u32 = 1;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
pub const ACCESS_READ_WRITE: u32 = 3;

/// `CUmemLocation`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    pub const DEVICE: u32 = 1;
    pub const HOST: u32 = 2;
    pub const HOST_NUMA: u32 = 3;

    pub const fn from_device(id: i32) -> Self {
        Self { kind: Self::DEVICE, id }
    }

    pub fn is_host(self) -> bool {
        self.kind != Self::DEVICE
    }

    /// Checks the location, and zeroes an id that is ignored. The machine has one NUMA node.
    pub fn validate(self) -> Result<Self> {
        match self.kind {
            Self::DEVICE => get_device(self.id).and(Ok(self)),
            Self::HOST => Ok(Self { id: 0, ..self }),
            _ => require(self == Self { kind: Self::HOST_NUMA, id: 0 }, INVALID_VALUE).and(Ok(self)),
        }
    }

    /// Returns a value that is independent of this process's ordinals: the device's UUID, or 0 for the host.
    pub fn encode_for_export(self) -> Result<u128> {
        if self.is_host() { Ok(0) } else { Ok(u128::from_be_bytes(get_device(self.id)?.uuid)) }
    }

    pub fn decode_from_export(encoded: u128) -> Result<Self> {
        if encoded == 0 {
            return Ok(Self { kind: Self::HOST_NUMA, id: 0 });
        }
        let device = (0..).zip(&*VISIBLE_DEVICES).find(|(_, device)| device.uuid == encoded.to_be_bytes());
        device.map(|(ordinal, _)| Self::from_device(ordinal)).ok_or(INVALID_DEVICE)
    }

    /// Charges `bytes` to the device. Host memory is not accounted.
    pub fn charge_memory(self, bytes: usize) -> Result<Option<MemoryCharge>> {
        (!self.is_host()).then(|| MemoryCharge::new(get_device(self.id)?, bytes)).transpose()
    }
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AccessDescriptor {
    pub location: Location,
    pub flags: u32,
}

/// The `CUmemAccess_flags` of each location that has been configured.
pub type AccessMap = BTreeMap<Location, u32>;

#[derive(Clone, Copy, PartialEq)]
pub enum MemoryKind {
    Device,
    Managed,
    /// Pinned memory that the driver allocated, with its flags.
    Pinned(u32),
    /// The caller's own memory, with its flags.
    Registered(u32),
}

impl MemoryKind {
    pub fn from_location(location: Location) -> Self {
        if location.is_host() { Self::Pinned(0) } else { Self::Device }
    }
}

/// The API that created an allocation, with the state that it needs.
pub enum Origin {
    /// `cuMemAlloc` and its relatives. Only device memory has a charge.
    Direct {
        _charge: Option<MemoryCharge>,
    },
    Pool(PoolCharge),
    /// `cuMemPoolImportPointer`.
    PoolImport,
    /// `cuIpcOpenMemHandle`.
    IpcImport {
        file_id: u64,
        open_count: usize,
    },
    /// `cuMemMap`.
    Mapping {
        memory: Arc<PhysicalMemory>,
        access: AccessMap,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum HintKey {
    ReadMostly,
    PreferredLocation,
    /// With a device ordinal, or `CU_DEVICE_CPU`.
    AccessedBy(i32),
    LastPrefetchLocation,
}

/// Advice for, or a prefetch of, a range of managed memory.
pub struct Hint {
    pub pages: Range<Address>,
    pub key: HintKey,
    /// `None` unsets the hint. A boolean hint uses the default location.
    pub value: Option<Location>,
}

pub struct Allocation {
    pub start: Address,
    pub bytes: usize,
    pub kind: MemoryKind,
    /// 0 for a mapping, which belongs to no context.
    pub context: Handle,
    pub device: i32,
    pub id: usize,
    pub origin: Origin,
    /// The file that backs the memory once it has been exported to other processes.
    pub ipc_file: Option<IpcFile>,
    /// For managed memory, oldest first. A later hint overrides an earlier one.
    pub hints: Vec<Hint>,
}

impl Allocation {
    pub fn end(&self) -> Address {
        self.start + self.bytes
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, MemoryKind::Pinned(_) | MemoryKind::Registered(_))
    }

    pub fn is_direct(&self) -> bool {
        matches!(self.origin, Origin::Direct { .. })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: unless it is registered, the allocation owns exactly this range.
        unsafe {
            match (&self.origin, self.kind) {
                (_, MemoryKind::Registered(_)) => {}
                (Origin::Mapping { .. }, _) => _ = remap_to_reservation(self.start, self.bytes),
                _ => _ = libc::munmap(self.start as _, self.bytes),
            }
        }
    }
}

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AllocationProperties {
    pub allocation_type: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32_metadata: Address,
    pub flags: u64,
}

/// The object behind a `CUmemGenericAllocationHandle`. It lives until it has no reference and no mapping.
pub struct PhysicalMemory {
    pub handle: Handle,
    pub properties: AllocationProperties,
    pub bytes: usize,
    pub file: ExportableFile,
    /// As in NVML, only the creating process is charged.
    pub _charge: Option<MemoryCharge>,
}

pub struct Pool {
    /// Equal in every process that has imported the pool.
    pub id: u64,
    pub location: Location,
    pub handle_types: u32,
    /// 0 means no limit.
    pub max_bytes: usize,
    pub is_imported: bool,
    /// The three `CU_MEMPOOL_ATTR_REUSE_*` values. They have no effect here.
    pub reuse_policies: [i32; 3],
    pub access: AccessMap,
    pub usage: Arc<Mutex<PoolUsage>>,
}

#[derive(Default)]
pub struct PoolUsage {
    pub used_bytes: usize,
    pub peak_used_bytes: usize,
    pub reserved_bytes: usize,
    pub peak_reserved_bytes: usize,
    pub release_threshold: usize,
    /// Covers `reserved_bytes`, in a device pool.
    pub charge: Option<MemoryCharge>,
}

impl PoolUsage {
    fn set_reserved(&mut self, bytes: usize) -> Status {
        self.charge.as_mut().map_or(Ok(()), |charge| charge.resize(bytes))?;
        self.reserved_bytes = bytes;
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(bytes);
        Ok(())
    }

    /// Releases unused memory until at most `keep_bytes` are reserved.
    pub fn trim(&mut self, keep_bytes: usize) {
        self.set_reserved(self.reserved_bytes.min(keep_bytes).max(self.used_bytes)).expect("shrinking cannot fail");
    }
}

/// Pool memory that counts as used until this is dropped.
pub struct PoolCharge {
    pub pool: Handle,
    usage: Arc<Mutex<PoolUsage>>,
    bytes: usize,
}

impl PoolCharge {
    pub fn new(pool: Handle, shared_usage: &Arc<Mutex<PoolUsage>>, bytes: usize) -> Result<Self> {
        let mut usage = lock(shared_usage);
        let used_bytes = usage.used_bytes.saturating_add(bytes);
        let reserved_bytes = usage.reserved_bytes.max(used_bytes);
        usage.set_reserved(reserved_bytes)?;
        usage.used_bytes = used_bytes;
        usage.peak_used_bytes = usage.peak_used_bytes.max(used_bytes);
        Ok(Self { pool, usage: shared_usage.clone(), bytes })
    }
}

impl Drop for PoolCharge {
    fn drop(&mut self) {
        let mut usage = lock(&self.usage);
        usage.used_bytes -= self.bytes;
        let threshold = usage.release_threshold;
        usage.trim(threshold);
    }
}
