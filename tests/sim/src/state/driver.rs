//! All of the driver's objects, under one lock. Nothing waits for the GPU while it holds the lock.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};

use super::graph::{ExecutableGraph, Graph, Node, UserObject};
use super::memory::{Allocation, Location, PhysicalMemory, Pool};
use super::objects::{Capture, Context, Event, Function, Kernel, Library, Module, PrimaryContext, Stream};
use crate::abi::{Address, Handle};
use crate::error::{CONTEXT_IS_DESTROYED, INVALID_CONTEXT, NOT_INITIALIZED, NOT_PERMITTED, Result, require};
use crate::machine::{Device, VISIBLE_DEVICES, get_device};
use crate::queue::IS_STREAM_THREAD;
use crate::shared_memory::map_anonymous;
use crate::sync::lock;

#[derive(Default)]
pub struct Driver {
    issued_handle_count: usize,
    /// By device ordinal.
    pub primary_contexts: HashMap<i32, PrimaryContext>,
    pub contexts: HashMap<Handle, Context>,
    pub streams: HashMap<Handle, Stream>,
    pub events: HashMap<Handle, Event>,

    pub allocations: BTreeMap<Address, Allocation>,
    /// The size of each range from `cuMemAddressReserve`.
    pub reservations: BTreeMap<Address, usize>,
    /// Physical memory to which the program holds references, with their number.
    pub physical_memory: HashMap<Handle, (Arc<PhysicalMemory>, usize)>,
    pub pools: HashMap<Handle, Pool>,
    pub default_pools: BTreeMap<Location, Handle>,
    /// The locations whose current pool has been set.
    pub current_pools: BTreeMap<Location, Handle>,

    pub libraries: HashMap<Handle, Library>,
    pub modules: HashMap<Handle, Module>,
    pub kernels: HashMap<Handle, Kernel>,
    pub functions: HashMap<Handle, Function>,

    /// By the graph that is being captured.
    pub captures: HashMap<Handle, Capture>,
    pub graphs: HashMap<Handle, Graph>,
    pub nodes: HashMap<Handle, Node>,
    pub executable_graphs: HashMap<Handle, ExecutableGraph>,
    /// One entry for each reference that the program holds.
    pub user_objects: Vec<Arc<UserObject>>,
}

pub type DriverGuard = MutexGuard<'static, Driver>;

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();

thread_local! {
    pub static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub fn initialize_driver() {
    DRIVER.get_or_init(Mutex::default);
}

pub fn lock_driver() -> Result<DriverGuard> {
    require(!IS_STREAM_THREAD.get(), NOT_PERMITTED)?;
    Ok(lock(DRIVER.get().ok_or(NOT_INITIALIZED)?))
}

/// Locks the driver if `device` is a valid ordinal.
pub fn lock_driver_for_device(device: i32) -> Result<DriverGuard> {
    lock_driver().and_then(|driver| get_device(device).and(Ok(driver)))
}

/// Returns the device if the driver is initialized.
pub fn check_device(device: i32) -> Result<&'static Device> {
    lock_driver().and_then(|_| get_device(device))
}

/// The first handles are reserved for the devices' primary contexts.
const RESERVED_HANDLE_COUNT: usize = 256;

/// Like NVIDIA's, handles are addresses that the driver has mapped, so they lie in a worker's address window.
fn encode_handle(index: usize) -> Handle {
    static BASE_ADDRESS: LazyLock<Address> =
        LazyLock::new(|| map_anonymous(0, 1 << 30, libc::PROT_NONE).expect("cannot reserve addresses for handles"));
    *BASE_ADDRESS + index * 16
}

/// A primary context keeps its handle while it is inactive and across resets.
pub fn get_primary_context_handle(device: i32) -> Handle {
    encode_handle(device.unsigned_abs() as usize)
}

/// Returns the device of `context` if it is a primary context.
pub fn find_primary_context_device(context: Handle) -> Option<i32> {
    (0..).take(VISIBLE_DEVICES.len()).find(|&device| get_primary_context_handle(device) == context)
}

pub fn peek_context_stack() -> Option<Handle> {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied())
}

impl Driver {
    pub fn create_handle(&mut self) -> Handle {
        self.issued_handle_count += 1;
        encode_handle(RESERVED_HANDLE_COUNT + self.issued_handle_count)
    }

    pub fn get_context(&mut self, handle: Handle) -> Result<&mut Context> {
        self.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)
    }

    /// Validates `handle`, for a call in which a null context means the current one.
    pub fn resolve_context(&mut self, handle: Handle) -> Result<Handle> {
        if handle != 0 {
            return self.get_context(handle).and(Ok(handle));
        }
        let current = peek_context_stack().ok_or(INVALID_CONTEXT)?;
        self.get_context(current).and(Ok(current)).or(Err(CONTEXT_IS_DESTROYED))
    }

    /// Returns the calling thread's context, unless it is destroyed or has a sticky error.
    pub fn get_current_context(&mut self) -> Result<Handle> {
        let handle = self.resolve_context(0)?;
        self.get_context(handle)?.sticky_error.check()?;
        Ok(handle)
    }
}
