//! Loads `libcuda.so.1` and `libnvidia-ml.so.1`, and calls their functions.

use std::{
    ffi::{CStr, OsStr, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    ptr,
    sync::atomic::{
        AtomicBool, AtomicPtr,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use cudarc::driver::sys;
use outboard_calls::{Call, CallInfo, Out, Status, table};
use outboard_protocol::{Refusal, handshake::Library};

use crate::error::{CudaResult, new_refusal};

/// The address of each call's function by call id, or null if the library lacks it. The table is global because a
/// loaded library is.
static FUNCTIONS: [AtomicPtr<c_void>; table::ID_LIMIT] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// Loads `library` and resolves all of its calls.
pub fn load_library(library: Library) -> Result<(), Refusal> {
    let calls: Vec<_> = match library {
        Library::Cuda => table::DRIVER.iter().flat_map(|(_, calls)| *calls).copied().collect(),
        Library::Nvml => table::NVML.to_vec(),
    };
    load_calls(library, &calls)
}

/// Loads `library` and resolves only `calls`.
pub fn load_calls(library: Library, calls: &[&CallInfo]) -> Result<(), Refusal> {
    let not_found = |file_name| {
        let remedy = "install NVIDIA's driver there, or add its directory to the library path";
        new_refusal(Status::NO_DEVICE, format!("the server has no {file_name}; {remedy}"))
    };
    type Resolver = Box<dyn Fn(&str) -> Option<*const c_void>>;
    let resolve: Resolver = match library {
        // SAFETY: the driver's initializers have no preconditions. Symbols are only read as addresses.
        Library::Cuda => unsafe {
            let driver = sys::is_culib_present().then(|| sys::culib()).ok_or_else(|| not_found("libcuda.so.1"))?;
            Box::new(|symbol| driver.get(symbol.as_bytes()).ok().map(|address| *address))
        },
        // SAFETY: symbols are only read as addresses.
        Library::Nvml => unsafe {
            let nvml = outboard_nvml::load_library().map_err(|_| not_found("libnvidia-ml.so.1"))?;
            Box::new(|symbol| nvml.get(symbol).ok().map(|address| *address))
        },
    };
    if resolve("outboardClient").is_some() {
        let reason =
            "the server loaded Outboard's client in place of NVIDIA's driver; remove the client from its library path";
        return Err(new_refusal(Status::NO_DEVICE, reason));
    }
    for info in calls {
        // A call's aliases have the same signature, and an older driver may export only those.
        if let Some(function) = info.symbols.iter().find_map(|symbol| resolve(symbol.name)) {
            FUNCTIONS[usize::from(info.id)].store(function.cast_mut(), Relaxed);
        }
    }
    Ok(())
}

/// Loads and initializes the CUDA driver.
pub fn init_cuda() -> Result<(), Refusal> {
    load_library(Library::Cuda)?;
    start_cuda()
}

/// Initializes the CUDA driver, which must be loaded.
pub fn start_cuda() -> Result<(), Refusal> {
    // SAFETY: the call takes no pointers.
    unsafe { call(table::cuInit { flags: 0 }) }.map_err(|status| {
        let reason = match status {
            Status::NO_DEVICE => {
                "the server has no GPU; check the NVRM lines in its kernel log, and CUDA_VISIBLE_DEVICES".to_owned()
            }
            _ => format!("the server's driver failed to start with {status}; see the NVRM lines in its kernel log"),
        };
        new_refusal(status, reason)
    })
}

/// Loads and initializes NVML. Does nothing after the first success.
pub fn init_nvml() -> Result<(), Refusal> {
    static INITIALIZED: AtomicBool = AtomicBool::new(false);
    if !INITIALIZED.load(Acquire) {
        load_library(Library::Nvml)?;
        // SAFETY: the call takes no pointers.
        unsafe { call(table::nvmlInit_v2 {}) }.map_err(|status| {
            let reason = format!(
                "the server's NVML failed to start with error {}; see the NVRM lines in its kernel log",
                status.0
            );
            new_refusal(Status::DEVICE_UNAVAILABLE, reason)
        })?;
        INITIALIZED.store(true, Release);
    }
    Ok(())
}

/// Loads the CUDA driver and returns the CUDA version that it supports.
pub fn get_version() -> Result<i32, Refusal> {
    load_library(Library::Cuda)?;
    // SAFETY: `version` is the only pointer.
    unsafe { query(|version| table::cuDriverGetVersion { version }) }
        .map_err(|status| new_refusal(status, format!("cuDriverGetVersion failed on the server with {status}")))
}

/// Returns the directory of the loaded library, from which the driver loads its compilers.
pub fn get_library_directory() -> Option<PathBuf> {
    let candidates = [table::cuInit::INFO, table::nvmlInit_v2::INFO];
    let function = candidates.into_iter().map(get_function).find(|function| !function.is_null())?;
    // SAFETY: on success `dladdr` fills the structure with a path that lives as long as the library.
    let path = unsafe {
        let mut symbol_info = std::mem::zeroed();
        (libc::dladdr(function, &mut symbol_info) != 0).then(|| CStr::from_ptr(symbol_info.dli_fname))
    }?;
    Some(std::fs::canonicalize(OsStr::from_bytes(path.to_bytes())).ok()?.parent()?.into())
}

/// Whether the loaded libraries export the call.
pub fn is_implemented(info: &CallInfo) -> bool {
    !get_function(info).is_null()
}

fn get_function(info: &CallInfo) -> *const c_void {
    FUNCTIONS[usize::from(info.id)].load(Relaxed)
}

/// Calls the function that `info` describes. Returns `None` if the loaded libraries lack it.
///
/// # Safety
/// `arguments` points to the call's argument structure, whose pointers meet the call's documented requirements.
pub unsafe fn invoke(info: &CallInfo, arguments: *const u8) -> Option<Status> {
    let function = get_function(info);
    // SAFETY: the function was resolved by this call's symbol, so it has the call's signature.
    (!function.is_null()).then(|| unsafe { (info.invoke)(function, arguments) })
}

/// Makes a call. Returns `NOT_SUPPORTED` if the loaded libraries lack it.
///
/// # Safety
/// The pointers in `call` meet the call's documented requirements.
pub unsafe fn call<C: Call>(call: C) -> CudaResult {
    // SAFETY: guaranteed by the caller.
    unsafe { invoke(C::INFO, ptr::from_ref(&call).cast()) }.unwrap_or(Status::NOT_SUPPORTED).into_result()
}

/// Makes the call that `build_call` returns, and returns the value of its output parameter.
///
/// # Safety
/// The call writes at most one valid `T` through the pointer that `build_call` receives. Its other pointers meet the
/// call's documented requirements.
pub unsafe fn query<T: Default, C: Call>(build_call: impl FnOnce(Out<T>) -> C) -> CudaResult<T> {
    let mut value = T::default();
    // SAFETY: guaranteed by the caller.
    unsafe { call(build_call((&mut value).into())) }?;
    Ok(value)
}
