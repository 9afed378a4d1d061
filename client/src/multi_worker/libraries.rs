//! A library and its kernels belong to no device, so each worker loads a copy when it first needs one. The application
//! knows only the handles from the worker that loaded the library first.

use outboard_calls::{
    CStrPtr, Function, In, Status,
    table::{cuKernelGetName, cuLibraryGetKernel, cuLibraryLoadData, cuLibraryUnload},
    types::Library,
};

use crate::{
    call::{call_context::CallContext, remote},
    error::CudaResult,
    loader::{image, loading},
};

/// Records that `kernels` belong to `library`.
pub fn register_kernels(cx: &CallContext, library: Library, kernels: &[Function]) {
    if cx.workers.connections.len() > 1 {
        cx.workers.library_copies.insert_kernels(library, kernels);
    }
}

/// Records that the application uses a managed variable in this worker's copy of `library`. Any other copy would have a
/// separate variable, so the library's kernels may run only in this worker from now on.
pub fn bind_to_worker(cx: &CallContext, library: Library) -> CudaResult {
    let copies = &cx.workers.library_copies;
    if copies.bind_to_worker(copies.get_original(library), cx.worker.index) {
        Ok(())
    } else {
        Err(reject_managed_variable(cx))
    }
}

fn reject_managed_variable(cx: &CallContext) -> Status {
    cx.report_unsupported("code with a __managed__ variable on a second leased device", "the devices share no memory")
}

/// Unloads the copies of `library`, which is about to be unloaded itself.
pub fn unload_copies(cx: &CallContext, library: Library) -> CudaResult {
    cx.workers.library_copies.remove_library(library).into_iter().try_for_each(|(worker_index, copy)| {
        cx.workers.library_copies.remove_library(copy);
        // SAFETY: the call takes no pointers.
        unsafe {
            loading::unload(
                &cx.with_worker(cx.workers.connections[worker_index]),
                copy,
                cuLibraryUnload { library: copy },
            )
        }
    })
}

/// Returns the handle of `library` in this call's worker, and loads a copy there if necessary.
pub fn get_local_library(cx: &CallContext, library: Library) -> CudaResult<Library> {
    let Some(owner) = cx.find_foreign_owner(library) else { return Ok(library) };
    let copies = &cx.workers.library_copies;
    copies.get_or_create_copy(library, cx.worker.index, || {
        let original = copies.get_settings(library).zip(owner.modules.get_image_range(library));
        let (settings, image_range) = original.ok_or(Status::INVALID_HANDLE)?;
        let mut copy = 0;
        let call = cuLibraryLoadData {
            library: (&mut copy).into(),
            image: 0,
            options: settings.ids.as_ptr() as usize,
            values: settings.values.as_ptr() as usize,
            count: settings.ids.len().try_into().map_err(|_| Status::INVALID_VALUE)?,
            library_options: In::NULL,
            library_values: In::NULL,
            library_count: 0,
        };
        // SAFETY: `image_range` is an arena allocation of the owner's, and the call's pointers are to locals.
        unsafe {
            let bytes = remote::read_array(&cx.with_worker(owner), image_range.start, image_range.len())?;
            loading::load_library(cx, image::upload_relocated_image(cx, bytes, image_range.start)?, call)?;
        }
        Ok(copy)
    })
}

/// Returns the handle of `kernel` in this call's worker. A handle that is not a `CUkernel` is returned unchanged.
pub fn get_local_kernel(cx: &CallContext, kernel: Function) -> CudaResult<Function> {
    let copies = &cx.workers.library_copies;
    let Some(library) = copies.get_library(kernel) else { return Ok(kernel) };
    if !copies.can_run_on(library, cx.worker.index) {
        return Err(reject_managed_variable(cx));
    }
    let library = get_local_library(cx, library)?;
    let Some(owner) = cx.find_foreign_owner(kernel.0) else { return Ok(kernel) };
    // SAFETY: the calls' pointers are their outputs and an interned string.
    let find_by_name = || unsafe {
        let name = remote::query_string(&cx.with_worker(owner), |name| cuKernelGetName { name, kernel })?;
        Ok(cx.query(|kernel| cuLibraryGetKernel { kernel, library, name: CStrPtr(name as _) })?.0)
    };
    copies.get_or_create_copy(kernel.0, cx.worker.index, find_by_name).map(Function)
}
