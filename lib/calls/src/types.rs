//! The table's scalar types, and the structures whose fields Outboard reads.
//!
//! cudarc's definitions contain Rust enums, for which an unchecked value from C would be undefined behavior. These
//! contain integers instead, and their sizes are checked against cudarc's at compile time.

use cudarc::driver::sys;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{
    handles::{Function, Stream},
    status::Status,
};

/// Defines aliases that affect routing, each with a marker type of the same name. See `role.rs`.
macro_rules! routed_aliases {
    ($($(#[$doc:meta])* $name:ident = $type:ty;)*) => {
        $($(#[$doc])* pub type $name = $type;)*

        pub(crate) mod markers {
            $(pub enum $name {})*
        }
    };
}

routed_aliases! {
    /// An address in the GPU's address space.
    Address = usize;
    /// A driver object that is opaque to the client.
    Handle = usize;
    Context = usize;
    /// A library, in a call that refers to its code on the current device.
    Library = usize;
    /// A `CUmemAccessDesc`: location type, location id and access flags.
    Access = [u32; 3];
    Device = i32;
}

/// The value of a C enum.
pub type Enum = u32;
pub type HostFn = Option<unsafe extern "C" fn(data: usize)>;
pub type StreamCallback = Option<unsafe extern "C" fn(stream: Stream, status: Status, data: usize)>;
pub type SharedMemoryFn = Option<unsafe extern "C" fn(block_size: i32) -> usize>;

pub type LogFn = Option<unsafe extern "C" fn(data: usize, level: Enum, message: *const u8, len: usize)>;
pub type NotificationFn = Option<unsafe extern "C" fn(notification: *const [u64; 2], data: usize, handle: Handle)>;
/// The key of a file in the daemon's broker: a secret export token, or the digest of a code image.
pub type BrokerKey = [u8; 32];
/// The bytes of an `outboard_coherence::wire::Command`.
pub type CoherenceCommand = [u64; 4];

/// Identifies a [`NestedStruct`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StructKind {
    AllocNode,
    ContextParams,
    CopyNode,
    HostNode,
    InstantiateParams,
    KernelNode,
    KernelNodeV1,
    LaunchConfig,
    MemOpNode,
    Node,
}

/// A structure that contains pointers, callbacks or host addresses.
pub trait NestedStruct {
    const KIND: StructKind;
}

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident $(= $original:ident)? $(as $kind:ident)? { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
        $(const _: () = assert!(size_of::<$name>() == size_of::<sys::$original>());)?
        $(impl NestedStruct for $name {
            const KIND: StructKind = StructKind::$kind;
        })?
    )*};
}

structures! {
    #[derive(Default, PartialEq, Eq)]
    Location = CUmemLocation { kind: Enum, id: i32 }
    IpcHandle = CUipcMemHandle { bytes: [u8; 64] }

    LaunchConfig = CUlaunchConfig as LaunchConfig {
        grid: [u32; 3], block: [u32; 3], shared: u32, stream: Stream, attributes: *mut LaunchAttribute, count: u32,
    }
    LaunchAttribute = CUlaunchAttribute { id: Enum, padding: u32, value: [u32; 16] }

    #[derive(Default)]
    CopyEndpoint2D { x: usize, y: usize, kind: Enum, host: usize, device: Address, array: Handle, pitch: usize }
    Copy2D = CUDA_MEMCPY2D { from: CopyEndpoint2D, to: CopyEndpoint2D, width: usize, height: usize }
    #[derive(Default)]
    CopyEndpoint3D {
        x: usize, y: usize, z: usize, level: usize, kind: Enum, host: usize, device: Address, array: Handle,
        context: Context, pitch: usize, height: usize,
    }
    /// Also the layout of `CUDA_MEMCPY3D_PEER`, which alone uses the endpoints' `context` fields.
    Copy3D = CUDA_MEMCPY3D as CopyNode { from: CopyEndpoint3D, to: CopyEndpoint3D, width: usize, height: usize, depth: usize }

    /// Either an address with its row length and layer height, or an array with its three offsets.
    Operand = CUmemcpy3DOperand { kind: Enum, address_or_array: usize, layout: [usize; 3] }
    BatchCopy3D = CUDA_MEMCPY3D_BATCH_OP { from: Operand, to: Operand, extent: [usize; 3], order: Enum, flags: u32 }

    DeviceLaunch = CUDA_LAUNCH_PARAMS {
        function: Function, grid: [u32; 3], block: [u32; 3], shared: u32, stream: Stream, parameters: *mut *mut u8,
    }
    KernelNodeV1 as KernelNodeV1 {
        function: Function, grid: [u32; 3], block: [u32; 3], shared: u32, parameters: *mut *mut u8, extra: *mut *mut u8,
    }
    KernelNode = CUDA_KERNEL_NODE_PARAMS as KernelNode { launch: KernelNodeV1, kernel: Function, context: Context }
    HostNode = CUDA_HOST_NODE_PARAMS as HostNode { function: HostFn, data: usize }
    AllocNode = CUDA_MEM_ALLOC_NODE_PARAMS_v2 as AllocNode {
        pool: [u64; 11], access: *mut [u32; 3], count: usize, size: usize, address: Address,
    }
    MemOpNode = CUDA_BATCH_MEM_OP_NODE_PARAMS_v2 as MemOpNode { context: Context, count: u32, operations: *mut [u64; 6], flags: u32 }
    ConditionalNode = CUDA_CONDITIONAL_NODE_PARAMS { handle: u64, kind: Enum, count: u32, graphs: usize, context: Context }
    Node = CUgraphNodeParams as Node { kind: Enum, reserved: [u32; 3], body: [u64; 29], end: u64 }
    InstantiateParams = CUDA_GRAPH_INSTANTIATE_PARAMS as InstantiateParams { flags: u64, stream: Stream, node: Handle, result: Enum }
    ContextParams = CUctxCreateParams as ContextParams { affinities: *mut [u32; 2], count: i32, graphics: usize }
}

/// The position of one parameter in a kernel's parameter buffer.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Parameter {
    pub offset: usize,
    pub size: usize,
}

/// The properties of a kernel that the client needs to validate and pack its launches.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelInfo {
    /// Equal for all handles of one kernel, so that an attribute change through one invalidates the caches of all.
    pub family: u64,
    /// The number of parameters.
    pub parameters: usize,
    /// The cluster size that the kernel requires, or zeros.
    pub cluster: [u32; 3],
}

/// Functions in the worker that the driver calls in place of the client's callbacks.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Trampolines {
    pub host_function: HostFn,
    pub stream_callback: StreamCallback,
    pub log: LogFn,
    pub notification: NotificationFn,
}

/// Returns the size of the value of a `CUmemPool_attribute`, in 32-bit words. Only byte counts have two.
pub fn count_pool_attribute_words(attribute: Enum) -> usize {
    const MAX_POOL_SIZE: Enum = 13;
    use sys::CUmemPool_attribute::{CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_USED_MEM_HIGH};
    let byte_counts = CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as Enum..=CU_MEMPOOL_ATTR_USED_MEM_HIGH as Enum;
    1 + usize::from(byte_counts.contains(&attribute) || attribute == MAX_POOL_SIZE)
}

/// Identifies a client's process among all machines and containers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ClientProcess {
    /// A hash of the kernel's boot ID.
    pub machine: u32,
    /// The inode number of the process's PID namespace.
    pub pid_namespace: u32,
    pub pid: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct WorkerProcess {
    pub pid: u32,
    pub client: ClientProcess,
}
