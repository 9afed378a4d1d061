//! Which workers have a copy of each library and kernel, in a process that has several workers.

use outboard_calls::{
    Function,
    types::{Enum, Handle, Library},
};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::error::CudaResult;

/// The JIT options with which a library was loaded, without log buffers.
#[derive(Clone, Default)]
pub struct CompilerSettings {
    pub ids: Vec<Enum>,
    pub values: Vec<usize>,
}

struct LibraryState {
    settings: CompilerSettings,
    /// The only worker that may run the library's kernels, once the application has the address of a managed variable
    /// there.
    bound_worker: Option<usize>,
}

#[derive(Default)]
struct CopyTable {
    libraries: FxHashMap<Library, LibraryState>,
    kernels: FxHashMap<Function, Library>,
    /// The handle of each copy, by the original library or kernel and the worker index.
    copies: FxHashMap<(Handle, usize), Handle>,
}

#[derive(Default)]
pub struct LibraryCopyRegistry {
    table: RwLock<CopyTable>,
    /// Held while a copy is created, so that each is created once.
    creation_lock: Mutex<()>,
}

impl LibraryCopyRegistry {
    pub fn insert_library(&self, library: Library, settings: CompilerSettings) {
        self.table.write().libraries.insert(library, LibraryState { settings, bound_worker: None });
    }

    pub fn insert_kernels(&self, library: Library, kernels: &[Function]) {
        self.table.write().kernels.extend(kernels.iter().map(|&kernel| (kernel, library)));
    }

    /// Returns the library of `kernel`, or `None` if the handle is not a `CUkernel`.
    pub fn get_library(&self, kernel: Function) -> Option<Library> {
        self.table.read().kernels.get(&kernel).copied()
    }

    pub fn get_settings(&self, library: Library) -> Option<CompilerSettings> {
        self.table.read().libraries.get(&library).map(|library| library.settings.clone())
    }

    /// Returns the handle by which the application knows `library`, which may be a copy.
    pub fn get_original(&self, library: Library) -> Library {
        let table = self.table.read();
        table.copies.iter().find(|(_, copy)| **copy == library).map_or(library, |((original, _), _)| *original)
    }

    /// Restricts `library` to worker `worker_index`. Returns `false` if it is already restricted to another.
    pub fn bind_to_worker(&self, library: Library, worker_index: usize) -> bool {
        let mut table = self.table.write();
        let state = table.libraries.get_mut(&library);
        state.is_none_or(|state| *state.bound_worker.get_or_insert(worker_index) == worker_index)
    }

    pub fn can_run_on(&self, library: Library, worker_index: usize) -> bool {
        let bound_worker = self.table.read().libraries.get(&library).and_then(|library| library.bound_worker);
        bound_worker.is_none_or(|bound_worker| bound_worker == worker_index)
    }

    /// Returns the copy of `original` in worker `worker_index`. `create_copy` runs if there is none yet.
    pub fn get_or_create_copy(
        &self,
        original: Handle,
        worker_index: usize,
        create_copy: impl FnOnce() -> CudaResult<Handle>,
    ) -> CudaResult<Handle> {
        let find_copy = || self.table.read().copies.get(&(original, worker_index)).copied();
        if let Some(copy) = find_copy() {
            return Ok(copy);
        }
        let _creating = self.creation_lock.lock();
        let copy = find_copy().map_or_else(create_copy, Ok)?;
        self.table.write().copies.insert((original, worker_index), copy);
        Ok(copy)
    }

    /// Removes `library` and its kernels. Returns the worker index and handle of each copy of the library.
    pub fn remove_library(&self, library: Library) -> Vec<(usize, Library)> {
        let mut table = self.table.write();
        let CopyTable { libraries, kernels, copies } = &mut *table;
        if libraries.remove(&library).is_none() {
            return Vec::new();
        }
        copies.retain(|(original, _), _| kernels.get(&Function(*original)) != Some(&library));
        kernels.retain(|_, owner| *owner != library);
        let removed = copies.extract_if(|(original, _), _| *original == library);
        removed.map(|((_, worker_index), copy)| (worker_index, copy)).collect()
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::Status;

    use super::*;

    const LIBRARY: Library = 0x10;
    const KERNEL: Function = Function(0x20);

    fn create_registry() -> LibraryCopyRegistry {
        let registry = LibraryCopyRegistry::default();
        registry.insert_library(LIBRARY, CompilerSettings::default());
        registry.insert_kernels(LIBRARY, &[KERNEL]);
        registry.get_or_create_copy(LIBRARY, 1, || Ok(0x110)).unwrap();
        registry.get_or_create_copy(KERNEL.0, 1, || Ok(0x120)).unwrap();
        registry
    }

    #[test]
    fn copy_is_created_once() {
        assert_eq!(create_registry().get_or_create_copy(LIBRARY, 1, || Err(Status::UNKNOWN)), Ok(0x110));
    }

    #[test]
    fn library_binds_to_one_worker() {
        let registry = create_registry();
        assert!(registry.bind_to_worker(registry.get_original(0x110), 1));
        assert!(!registry.bind_to_worker(LIBRARY, 0));
        assert!(!registry.can_run_on(LIBRARY, 0));
    }

    #[test]
    fn removal_includes_kernel_copies() {
        let registry = create_registry();
        assert_eq!(registry.remove_library(LIBRARY), [(1, 0x110)]);
        assert_eq!(registry.get_library(KERNEL), None);
        assert_eq!(registry.get_or_create_copy(KERNEL.0, 1, || Ok(0x130)), Ok(0x130));
    }
}
