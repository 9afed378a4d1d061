//! Graphs, and the operations that streams and graph nodes execute.

use std::collections::HashMap;
use std::sync::Arc;

use crate::abi::{Address, Handle};
use crate::queue::{Fence, Work};

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelParametersV1 {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub argument_pointers: Address,
    pub extra: Address,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2` and `_v3`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelParameters {
    pub v1: KernelParametersV1,
    /// Used if `v1.function` is null.
    pub kernel: Handle,
    pub context: Handle,
}

/// A validated launch, which owns a copy of its arguments.
pub struct KernelLaunch {
    /// `argument_pointers` refers to `_argument_pointers`, whose entries refer to `arguments`.
    pub parameters: KernelParameters,
    pub arguments: Vec<u8>,
    pub _argument_pointers: Vec<Address>,
}

/// The fields that locate the memory of one endpoint of a `CUDA_MEMCPY2D` or `CUDA_MEMCPY3D`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CopyMemory {
    pub memory_type: u32,
    pub host: Address,
    pub device: Address,
    pub array: Handle,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CopyEndpoint3D {
    pub origin: [usize; 3],
    pub level_of_detail: usize,
    pub memory: CopyMemory,
    pub reserved: usize,
    pub pitch: usize,
    pub rows_per_layer: usize,
}

/// Bytes per row, rows, and layers.
pub type Extent = [usize; 3];

/// `CUDA_MEMCPY3D`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Copy3D {
    pub source: CopyEndpoint3D,
    pub destination: CopyEndpoint3D,
    pub extent: Extent,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MemsetParameters {
    pub start: Address,
    pub pitch: usize,
    pub value: u32,
    pub element_bytes: u32,
    /// In elements.
    pub width: usize,
    pub rows: usize,
}

/// `CUDA_HOST_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostParameters {
    pub function: Option<extern "C" fn(Address)>,
    pub data: Address,
}

#[derive(Clone)]
pub enum Operation {
    Kernel(Arc<KernelLaunch>, Work),
    Copy(Box<Copy3D>, Work),
    Memset(MemsetParameters, Work),
    Host(HostParameters, Work),
    /// The node owns this graph.
    ChildGraph(Handle),
    Empty,
    EventWait(Handle),
    EventRecord(Handle),
    /// A wait for, or a write of, a value in memory.
    MemoryValue(Work),
}

impl Operation {
    /// The `CUgraphNodeType`.
    pub fn node_type(&self) -> u32 {
        match self {
            Self::Kernel(..) => 0,
            Self::Copy(..) => 1,
            Self::Memset(..) => 2,
            Self::Host(..) => 3,
            Self::ChildGraph(_) => 4,
            Self::Empty => 5,
            Self::EventWait(_) => 6,
            Self::EventRecord(_) => 7,
            Self::MemoryValue(_) => 12,
        }
    }

    /// Returns `None` for an operation that needs the driver's state, or does nothing.
    pub fn into_work(self) -> Option<Work> {
        match self {
            Self::Kernel(_, work)
            | Self::Copy(_, work)
            | Self::Memset(_, work)
            | Self::Host(_, work)
            | Self::MemoryValue(work) => Some(work),
            Self::ChildGraph(_) | Self::Empty | Self::EventWait(_) | Self::EventRecord(_) => None,
        }
    }
}

pub struct Node {
    pub graph: Handle,
    pub dependencies: Vec<Handle>,
    pub operation: Operation,
    /// Only a node of an executable graph can be disabled.
    pub is_enabled: bool,
}

#[derive(Default)]
pub struct Graph {
    /// In the order of creation.
    pub nodes: Vec<Handle>,
    /// In a clone, maps each node of the original graph to its copy.
    pub cloned_nodes: HashMap<Handle, Handle>,
    /// One entry for each reference that the graph holds.
    pub user_objects: Vec<Arc<UserObject>>,
    /// The graph belongs to a child graph node or an executable graph, and cannot be destroyed directly.
    pub is_embedded: bool,
}

pub struct ExecutableGraph {
    /// A private clone of the instantiated graph.
    pub graph: Handle,
    pub flags: u64,
    /// Each launch waits for the previous one, on any stream.
    pub last_launch: Option<Fence>,
}

/// Runs its destructor on a new thread when the last reference is dropped.
pub struct UserObject {
    pub handle: Handle,
    pub destroy: extern "C" fn(Address),
    pub data: Address,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let (destroy, data) = (self.destroy, self.data);
        std::thread::spawn(move || destroy(data));
    }
}
