//! Contexts and their error state.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};

use outboard_calls::{
    Status, Stream,
    types::{Context, Device},
};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::error::CudaResult;

/// The state of one context. It is never freed, because any thread may still have it on its context stack. It is reused
/// when the driver reuses the handle.
#[derive(Default)]
pub struct ContextState {
    pub handle: Context,
    pub worker_index: usize,
    device: AtomicI32,
    is_primary: AtomicBool,
    is_active: AtomicBool,
    generation: AtomicU32,
    /// The first sticky or deferred error, or 0.
    error: AtomicI32,
    /// The result of `cuCtxGetId`, or 0 until it is first needed.
    pub id: AtomicU64,
    /// The number of references taken with `cuCtxAttach`.
    pub attach_count: AtomicU32,
    pub local_storage: RwLock<Vec<LocalStorageEntry>>,
    /// Non-blocking streams that the client created for its own use and that are not in use.
    pub idle_streams: Mutex<Vec<Stream>>,
}

/// Identifies a context between one reset and the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextGeneration {
    pub handle: Context,
    generation: u32,
}

pub type LocalStorageDestructor = Option<unsafe extern "C" fn(context: Context, key: usize, value: usize)>;

/// A value that one of NVIDIA's libraries has attached to a context.
pub struct LocalStorageEntry {
    pub key: usize,
    pub value: usize,
    pub destructor: LocalStorageDestructor,
}

impl ContextState {
    /// The application's ordinal of the context's device.
    #[inline]
    pub fn device(&self) -> Device {
        self.device.load(Relaxed)
    }

    #[inline]
    pub fn is_primary(&self) -> bool {
        self.is_primary.load(Relaxed)
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Whether the driver accepts `handle`. A primary context's handle stays valid while the context is inactive.
    #[inline]
    pub fn has_valid_handle(&self) -> bool {
        self.is_active() || self.is_primary()
    }

    /// Whether the context is active and has no recorded error, so that valid calls succeed in it.
    #[inline]
    pub fn is_healthy(&self) -> bool {
        self.is_active() && self.error.load(Relaxed) == 0
    }

    pub fn generation(&self) -> ContextGeneration {
        ContextGeneration { handle: self.handle, generation: self.generation.load(Relaxed) }
    }

    pub fn activate(&self) {
        self.is_active.store(true, Relaxed);
    }

    /// Records that the context was destroyed or reset, and starts its next generation.
    pub fn deactivate(&self) {
        self.is_active.store(false, Relaxed);
        self.generation.fetch_add(1, Relaxed);
        self.error.store(0, Relaxed);
        self.id.store(0, Relaxed);
        self.idle_streams.lock().clear();
    }

    /// Records `status` until the context is reset. Returns `false` if an earlier error is already recorded.
    pub fn set_sticky_error(&self, status: Status) -> bool {
        self.error.compare_exchange(0, status.0, Relaxed, Relaxed).is_ok()
    }

    /// Returns the error of a posted call, unless it is one that the driver itself keeps returning.
    #[inline]
    pub fn check_deferred_error(&self) -> CudaResult {
        Status(self.error.load(Relaxed))
            .into_result()
            .or_else(|error| if error.is_sticky() { Ok(()) } else { Err(error) })
    }

    /// Empties `local_storage`, newest entry first. No lock is held while a destructor runs, since it may call CUDA.
    pub unsafe fn run_storage_destructors(&self) {
        while let Some(LocalStorageEntry { key, value, destructor }) = { self.local_storage.write().pop() } {
            destructor.inspect(|destructor| destructor(self.handle, key, value));
        }
    }
}

/// The contexts of one worker.
pub struct ContextRegistry {
    worker_index: usize,
    contexts: RwLock<FxHashMap<Context, &'static ContextState>>,
}

impl ContextRegistry {
    pub fn new(worker_index: usize) -> Self {
        Self { worker_index, contexts: RwLock::default() }
    }

    /// Records a context. A primary context stays inactive until the caller activates it.
    pub fn register(&self, handle: Context, device: Device, is_primary: bool) -> &'static ContextState {
        let mut contexts = self.contexts.write();
        let context = *contexts.entry(handle).or_insert_with(|| {
            Box::leak(Box::new(ContextState { handle, worker_index: self.worker_index, ..ContextState::default() }))
        });
        context.device.store(device, Relaxed);
        context.is_primary.store(is_primary, Relaxed);
        if !is_primary {
            context.activate();
        }
        context
    }

    pub fn get(&self, handle: Context) -> Option<&'static ContextState> {
        self.contexts.read().get(&handle).copied()
    }

    /// Returns any active context that satisfies `predicate`.
    pub fn find_active(&self, predicate: impl Fn(&ContextState) -> bool) -> Option<&'static ContextState> {
        self.contexts.read().values().copied().find(|context| context.is_active() && predicate(context))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ILLEGAL_ADDRESS: Status = Status(700);

    fn create_context() -> &'static ContextState {
        ContextRegistry::new(0).register(0x10, 0, false)
    }

    #[test]
    fn first_error_is_kept() {
        let context = create_context();
        assert!(context.set_sticky_error(Status::INVALID_VALUE));
        assert!(!context.set_sticky_error(Status::UNKNOWN));
        assert_eq!(context.check_deferred_error(), Err(Status::INVALID_VALUE));
    }

    #[test]
    fn gpu_fault_is_left_for_the_driver_to_report() {
        let context = create_context();
        context.set_sticky_error(ILLEGAL_ADDRESS);
        assert!(!context.is_healthy());
        assert_eq!(context.check_deferred_error(), Ok(()));
    }

    #[test]
    fn reused_handle_starts_a_clean_generation() {
        let registry = ContextRegistry::new(0);
        let context = registry.register(0x10, 0, false);
        let first_generation = context.generation();
        context.set_sticky_error(ILLEGAL_ADDRESS);
        context.deactivate();
        assert!(std::ptr::eq(registry.register(0x10, 1, false), context));
        assert!(context.is_healthy());
        assert_ne!(context.generation(), first_generation);
    }

    #[test]
    fn inactive_primary_context_keeps_its_handle() {
        let registry = ContextRegistry::new(0);
        assert!(registry.register(0x10, 0, true).has_valid_handle());
        assert!(registry.find_active(|_| true).is_none());
    }
}
