//! The process's and the thread's state, from which each call's `CallContext` is made.

use std::{
    cell::Cell,
    ffi::c_void,
    sync::{LazyLock, OnceLock},
};

use outboard_calls::{Call, Status, Stream, table::cuStreamDestroy_v2};
use outboard_session::{CallStats, Connector};

use crate::{
    api::{event_pool, stream},
    call::{call_context::CallContext, worker_set::WorkerSet},
    error::CudaResult,
    ffi::fork,
    profiling::profiler::Profiler,
    state::{process::ProcessState, thread::ThreadState},
};

pub static PROCESS: LazyLock<ProcessState> = LazyLock::new(ProcessState::default);
pub static STATS: CallStats = CallStats::new();
/// Shared by CUDA and NVML.
pub static CONNECTOR: Connector = Connector::new(&STATS);
/// Exists once the process has loaded CUPTI, or is being traced.
pub static PROFILER: OnceLock<Profiler> = OnceLock::new();
/// The result of the first `cuInit`.
static WORKERS: OnceLock<CudaResult<WorkerSet>> = OnceLock::new();

/// Its destructor frees a thread's state.
static THREAD_KEY: LazyLock<libc::pthread_key_t> = LazyLock::new(|| {
    let mut key = libc::pthread_key_t::MAX;
    // SAFETY: the pointer is to a local. On failure the key stays invalid, and thread states are leaked.
    unsafe { libc::pthread_key_create(&mut key, Some(destroy_thread_state)) };
    key
});

thread_local! {
    // It has no destructor, because the CUDA runtime calls the driver from `atexit` handlers, which run after the main
    // thread's thread-local destructors.
    static THREAD: Cell<*const ThreadState> = const { Cell::new(std::ptr::null()) };
}

/// Connects to the workers on the first call. As with NVIDIA's driver, a failure is permanent.
pub fn initialize_workers() -> CudaResult {
    extern "C" fn print_statistics() {
        STATS.print_report();
    }
    extern "C" fn prepare_fork() {
        let _ = std::panic::catch_unwind(|| get_workers().map(fork::prepare_fork));
    }
    let connect = || {
        // SAFETY: the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare_fork), Some(fork::resume_parent), Some(fork::resume_child)) };
        if STATS.enable_from_env() {
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(print_statistics) };
        }
        WorkerSet::connect(&PROCESS, &CONNECTOR, &STATS)
    };
    WORKERS.get_or_init(connect).as_ref().map_err(|&status| status)?;
    get_workers().map(drop)
}

/// Fails unless `cuInit` has succeeded in this process, as opposed to a parent that forked it.
#[inline(always)]
fn get_workers() -> CudaResult<&'static WorkerSet> {
    match WORKERS.get() {
        Some(Ok(workers)) if !workers.is_inherited() => Ok(workers),
        _ => Err(Status::NOT_INITIALIZED),
    }
}

/// Returns the context for a call on this thread.
///
/// # Safety
/// The result is not used after the exported function that is being served returns.
#[inline(always)]
pub unsafe fn create_call_context<'a>(call_id: u16, default_stream: Stream) -> CudaResult<CallContext<'a>> {
    let workers = get_workers()?;
    Ok(CallContext::new(get_thread_state(), workers, call_id, default_stream))
}

/// # Safety
/// As for [`create_call_context`].
#[inline(always)]
pub unsafe fn get_thread_state<'a>() -> &'a ThreadState {
    let thread = THREAD.get();
    &*if thread.is_null() { create_thread_state() } else { thread }
}

#[cold]
fn create_thread_state() -> *const ThreadState {
    let thread = Box::into_raw(Box::<ThreadState>::default());
    // SAFETY: the key's destructor expects a pointer from `Box::into_raw`.
    unsafe { libc::pthread_setspecific(*THREAD_KEY, thread.cast()) };
    THREAD.set(thread);
    thread
}

unsafe extern "C" fn destroy_thread_state(thread: *mut c_void) {
    let _ = std::panic::catch_unwind(|| {
        let cx = create_call_context(cuStreamDestroy_v2::INFO.id, Stream::LEGACY)?;
        stream::destroy_default_streams(&cx).and(event_pool::destroy_spare_events(&cx))
    });
    THREAD.set(std::ptr::null());
    drop(Box::from_raw(thread.cast::<ThreadState>()));
}
