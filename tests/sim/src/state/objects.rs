//! Contexts, streams, events and loaded code.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;
use std::time::Instant;

use crate::abi::{Address, Handle};
use crate::kernels::KernelCode;
use crate::machine::MemoryCharge;
use crate::queue::{Fence, Queue, StickyError};
use crate::shared_memory::SharedEvent;

#[derive(Default)]
pub struct Context {
    pub id: usize,
    pub device: i32,
    pub _base_memory: Option<MemoryCharge>,
    /// The memory of thread stacks beyond their default size.
    pub stack_memory: Option<MemoryCharge>,
    pub flags: u32,
    /// Indexed by `CUlimit`.
    pub limits: [usize; 7],
    pub cache_config: u32,
    pub sticky_error: Arc<StickyError>,
    /// The legacy stream under `None`, and each thread's default stream. They are created on first use.
    pub default_streams: HashMap<Option<ThreadId>, Handle>,
    /// The pending work of destroyed streams, and whether each was a blocking stream.
    pub draining_streams: Vec<(Fence, bool)>,
    /// The address of each of `kernels::list_globals`. All modules of the context share them.
    pub globals: Arc<[Address]>,
}

#[derive(Default)]
pub struct PrimaryContext {
    pub retain_count: usize,
    pub flags: u32,
}

/// `CU_STREAM_NON_BLOCKING`.
pub const NON_BLOCKING: u32 = 1;

pub struct Stream {
    pub context: Handle,
    pub is_legacy: bool,
    /// `Some` while the stream is capturing.
    pub capture_position: Option<CapturePosition>,
    pub flags: u32,
    pub priority: i32,
    pub queue: Arc<Queue>,
}

impl Stream {
    pub fn is_blocking(&self) -> bool {
        self.flags & NON_BLOCKING == 0
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// An active stream capture.
pub struct Capture {
    pub origin_stream: Handle,
    pub mode: u32,
    pub thread: ThreadId,
    pub is_valid: bool,
}

/// The position of a stream or an event in a capture.
#[derive(Clone)]
pub struct CapturePosition {
    pub graph: Handle,
    /// The dependencies of the next captured node.
    pub dependencies: Vec<Handle>,
}

/// An event's most recent record in this process.
#[derive(Clone)]
pub enum EventRecord {
    None,
    /// The time is set when the record completes.
    Queued(Fence, Arc<OnceLock<Instant>>),
    Captured(CapturePosition),
}

pub struct Event {
    pub context: Handle,
    pub flags: u32,
    pub record: EventRecord,
    /// `Some` for an interprocess event.
    pub shared: Option<Arc<SharedEvent>>,
}

/// The `CUfunction_attribute` values that the program has set.
pub type AttributeOverrides = HashMap<u32, i32>;

pub struct Library {
    /// In the order of `kernels::list_kernels`.
    pub kernels: Vec<Handle>,
}

pub struct Module {
    pub context: Handle,
    pub library: Option<Handle>,
    /// In the order of `kernels::list_kernels`.
    pub functions: Vec<Handle>,
}

pub struct Kernel {
    pub code: &'static KernelCode,
    pub library: Handle,
    pub attributes: AttributeOverrides,
}

pub struct Function {
    pub code: &'static KernelCode,
    pub module: Handle,
    pub kernel: Option<Handle>,
    pub attributes: AttributeOverrides,
}
