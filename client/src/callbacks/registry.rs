//! Stream callbacks, host nodes and user object destructors, by callback id.

use std::{
    mem::ManuallyDrop,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use outboard_calls::{
    Status,
    types::{Copy3D, HostNode},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::error::CudaResult;

/// The parameters that the application passed for a graph node, which it can read back.
#[derive(Clone, Copy)]
pub enum OriginalParams {
    None,
    HostNode(HostNode),
    Memcpy(Copy3D),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallbackLifetime {
    /// Removed after it runs.
    Once,
    /// Like `Once`, but if the connection is lost first, it runs with `CUDA_ERROR_DEVICE_UNAVAILABLE`.
    OnceOrOnDisconnect,
    /// Part of a graph, which can run it any number of times.
    Persistent,
}

pub struct Callback {
    /// Receives the status of the stream.
    pub action: Box<dyn Fn(Status) + Send + Sync>,
    pub lifetime: CallbackLifetime,
    pub original_params: OriginalParams,
}

#[derive(Default)]
pub struct CallbackRegistry {
    callbacks: Mutex<FxHashMap<usize, Arc<Callback>>>,
    last_id: AtomicUsize,
    /// The ids of the application's host nodes, by function address and user data.
    host_node_ids: Mutex<FxHashMap<(usize, usize), usize>>,
}

/// Removes its callback from the registry when dropped.
pub struct CallbackRegistration {
    registry: &'static CallbackRegistry,
    pub id: usize,
}

impl CallbackRegistry {
    pub fn register(&'static self, callback: Callback) -> CallbackRegistration {
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        self.callbacks.lock().insert(id, callback.into());
        CallbackRegistration { registry: self, id }
    }

    /// Returns the id for the host node `node`. Any graph may come to contain the node, so the callback that
    /// `create_callback` returns is never removed, and is shared by all nodes with the same function and user data.
    pub fn register_host_node(
        &'static self,
        node: HostNode,
        create_callback: impl FnOnce() -> CudaResult<Callback>,
    ) -> CudaResult<usize> {
        let key = (node.function.map_or(0, |function| function as usize), node.data);
        let mut ids = self.host_node_ids.lock();
        if let Some(&id) = ids.get(&key) {
            return Ok(id);
        }
        let id = self.register(create_callback()?).detach();
        ids.insert(key, id);
        Ok(id)
    }

    /// Whether callback `id` has yet to finish.
    pub fn contains(&self, id: usize) -> bool {
        self.callbacks.lock().contains_key(&id)
    }

    pub fn get_original_params(&self, id: usize) -> OriginalParams {
        self.callbacks.lock().get(&id).map_or(OriginalParams::None, |callback| callback.original_params)
    }

    /// Runs callback `id` with no lock held, and removes it unless it is persistent.
    pub fn run(&self, id: usize, status: Status) {
        let Some(callback) = self.callbacks.lock().get(&id).cloned() else { return };
        (callback.action)(status);
        if callback.lifetime != CallbackLifetime::Persistent {
            self.remove(id);
        }
    }

    /// Removes all callbacks once the connection is lost, and runs those on which other workers' streams may be waiting.
    pub fn cancel_all(&self) {
        let callbacks = std::mem::take(&mut *self.callbacks.lock());
        for callback in callbacks.values().filter(|callback| callback.lifetime == CallbackLifetime::OnceOrOnDisconnect)
        {
            (callback.action)(Status::DEVICE_UNAVAILABLE);
        }
    }

    fn remove(&self, id: usize) {
        // The callback is dropped after the lock is released, because it can own registrations of others.
        let callback = self.callbacks.lock().remove(&id);
        drop(callback);
    }
}

impl CallbackRegistration {
    /// Leaves the callback registered, and returns its id.
    pub fn detach(self) -> usize {
        ManuallyDrop::new(self).id
    }
}

impl Drop for CallbackRegistration {
    fn drop(&mut self) {
        self.registry.remove(self.id);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn create_registry() -> &'static CallbackRegistry {
        Box::leak(Box::default())
    }

    fn create_callback(lifetime: CallbackLifetime, action: impl Fn(Status) + Send + Sync + 'static) -> Callback {
        Callback { action: Box::new(action), lifetime, original_params: OriginalParams::None }
    }

    /// Registers a callback, calls `trigger` with its id, and returns the statuses that the callback received.
    fn record_runs(lifetime: CallbackLifetime, trigger: impl FnOnce(&CallbackRegistry, usize)) -> Vec<Status> {
        let (registry, (sender, receiver)) = (create_registry(), mpsc::channel());
        let id = registry.register(create_callback(lifetime, move |status| sender.send(status).unwrap())).detach();
        trigger(registry, id);
        receiver.try_iter().collect()
    }

    #[test]
    fn only_persistent_callback_runs_again() {
        let run_twice = |registry: &CallbackRegistry, id| (0..2).for_each(|_| registry.run(id, Status::SUCCESS));
        assert_eq!(record_runs(CallbackLifetime::Once, run_twice).len(), 1);
        assert_eq!(record_runs(CallbackLifetime::Persistent, run_twice).len(), 2);
    }

    #[test]
    fn disconnect_runs_only_callbacks_that_request_it() {
        let disconnect = |registry: &CallbackRegistry, _| registry.cancel_all();
        assert_eq!(record_runs(CallbackLifetime::Once, disconnect), []);
        assert_eq!(record_runs(CallbackLifetime::OnceOrOnDisconnect, disconnect), [Status::DEVICE_UNAVAILABLE]);
    }

    #[test]
    fn removal_releases_owned_registrations() {
        let registry = create_registry();
        let inner = registry.register(create_callback(CallbackLifetime::Persistent, |_| {}));
        let inner_id = inner.id;
        drop(registry.register(create_callback(CallbackLifetime::Once, move |_| _ = &inner)));
        assert!(!registry.contains(inner_id));
    }
}
