//! Arena memory that the driver keeps using for a module, library or linker.

use std::{ops::Range, sync::Arc};

use outboard_calls::{
    Status,
    types::{Enum, Handle},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{error::CudaResult, state::arena::ArenaAllocation};

/// An application's log buffer for the JIT compiler.
pub struct JitLog {
    /// The buffer's address in this process.
    pub local_address: usize,
    /// The offset of the worker's buffer in `JitOptions::allocation`.
    pub offset: usize,
    pub len: usize,
}

/// JIT options that have been copied to the worker.
#[derive(Default)]
pub struct JitOptions {
    /// Holds the values, then the option ids, then the logs. It is `None` if there are no options.
    pub allocation: Option<ArenaAllocation>,
    pub ids: Vec<Enum>,
    pub values: Vec<usize>,
    /// The address of the application's value array, which receives output options.
    pub local_values: usize,
    pub logs: Vec<JitLog>,
}

impl JitOptions {
    /// The worker's addresses of the id array and the value array.
    pub fn addresses(&self) -> (usize, usize) {
        self.allocation
            .as_ref()
            .map_or((0, 0), |allocation| (allocation.address + 8 * self.ids.len(), allocation.address))
    }
}

struct Linker {
    options: Arc<JitOptions>,
    /// The linked image, which the application may use until it destroys the linker.
    output: Vec<u8>,
}

#[derive(Default)]
pub struct ModuleRegistry {
    /// The images that the driver reads until their module or library is unloaded.
    images: Mutex<FxHashMap<Handle, ArenaAllocation>>,
    linkers: Mutex<FxHashMap<Handle, Linker>>,
}

impl ModuleRegistry {
    pub fn insert_image(&self, owner: Handle, image: ArenaAllocation) {
        self.images.lock().insert(owner, image);
    }

    pub fn get_image_range(&self, owner: Handle) -> Option<Range<usize>> {
        self.images.lock().get(&owner).map(|image| image.address..image.address + image.len)
    }

    pub fn remove_image(&self, owner: Handle) -> Option<ArenaAllocation> {
        self.images.lock().remove(&owner)
    }

    pub fn insert_linker(&self, linker: Handle, options: JitOptions) {
        self.linkers.lock().insert(linker, Linker { options: options.into(), output: Vec::new() });
    }

    pub fn get_linker_options(&self, linker: Handle) -> Option<Arc<JitOptions>> {
        self.linkers.lock().get(&linker).map(|linker| linker.options.clone())
    }

    pub fn set_linker_output(&self, linker: Handle, output: Vec<u8>) -> CudaResult {
        self.linkers.lock().get_mut(&linker).ok_or(Status::INVALID_HANDLE)?.output = output;
        Ok(())
    }

    /// Removes `linker` and returns its options, which must outlive the driver's linker.
    pub fn remove_linker(&self, linker: Handle) -> Option<Arc<JitOptions>> {
        self.linkers.lock().remove(&linker).map(|linker| linker.options)
    }
}
