//! Graph launches and updates that can be posted, and client-side copies of node parameters.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use lru::LruCache;
use outboard_calls::types::Handle;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashSet;

/// Bounds the memory used by an application whose updates all differ.
const MAX_VALIDATED_UPDATES: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

pub struct GraphRegistry {
    /// Executable graphs that have been launched successfully.
    validated_graphs: RwLock<FxHashSet<Handle>>,
    /// Digests of the updates that the driver has accepted since any graph was last modified.
    validated_updates: RwLock<LruCache<u64, ()>>,
    has_validated_update: AtomicBool,
    has_event_or_alloc_nodes: AtomicBool,
    has_untracked_events: AtomicBool,
    has_staged_copy_nodes: AtomicBool,
    /// Copies of the arrays that the driver owns for a node, by node and array index.
    node_arrays: Mutex<BTreeMap<(Handle, usize), Vec<u128>>>,
}

impl Default for GraphRegistry {
    fn default() -> Self {
        Self {
            validated_graphs: RwLock::default(),
            validated_updates: LruCache::sparse(MAX_VALIDATED_UPDATES).into(),
            has_validated_update: false.into(),
            has_event_or_alloc_nodes: false.into(),
            has_untracked_events: false.into(),
            has_staged_copy_nodes: false.into(),
            node_arrays: Mutex::default(),
        }
    }
}

impl GraphRegistry {
    /// Whether any graph allocates memory, or records or waits for an event. A graph launch can then fail, or affect
    /// other streams.
    #[inline]
    pub fn has_event_or_alloc_nodes(&self) -> bool {
        self.has_event_or_alloc_nodes.load(Relaxed)
    }

    pub fn mark_event_or_alloc_node(&self) {
        self.has_event_or_alloc_nodes.store(true, Relaxed);
        self.mark_untracked_event();
    }

    /// Whether an event may be recorded or awaited other than by a stream call, which the client does not see.
    #[inline]
    pub fn has_untracked_events(&self) -> bool {
        self.has_untracked_events.load(Relaxed)
    }

    pub fn mark_untracked_event(&self) {
        self.has_untracked_events.store(true, Relaxed);
    }

    /// Whether the client has replaced any memcpy node with a child graph.
    pub fn has_staged_copy_nodes(&self) -> bool {
        self.has_staged_copy_nodes.load(Relaxed)
    }

    pub fn mark_staged_copy_node(&self) {
        self.has_staged_copy_nodes.store(true, Relaxed);
    }

    pub fn is_launch_validated(&self, exec: Handle) -> bool {
        self.validated_graphs.read().contains(&exec)
    }

    pub fn mark_launch_validated(&self, exec: Handle) {
        self.validated_graphs.write().insert(exec);
    }

    pub fn is_update_validated(&self, digest: u64) -> bool {
        self.validated_updates.read().contains(&digest)
    }

    pub fn mark_update_validated(&self, digest: u64) {
        self.has_validated_update.store(true, Relaxed);
        self.validated_updates.write().put(digest, ());
    }

    /// Requires every update to be validated again. Returns whether an update may ever have been posted.
    pub fn invalidate_updates(&self) -> bool {
        let may_have_posted = self.has_validated_update.load(Relaxed);
        if may_have_posted {
            self.validated_updates.write().clear();
        }
        may_have_posted
    }

    /// Removes the executable graph `exec`, whose handle the driver may reuse.
    pub fn remove_exec(&self, exec: Handle) {
        self.validated_graphs.write().remove(&exec);
        self.invalidate_updates();
    }

    pub fn invalidate_all(&self) {
        self.validated_graphs.write().clear();
        self.invalidate_updates();
    }

    /// Stores a copy of `contents` and returns its address. The previous copy is overwritten in place if it is large
    /// enough, because the application may still hold its address, which natively refers to the same memory.
    pub fn store_node_array(&self, node: Handle, array_index: usize, contents: &[u128]) -> *mut u8 {
        let mut node_arrays = self.node_arrays.lock();
        let copy = node_arrays.entry((node, array_index)).or_default();
        contents.clone_into(copy);
        copy.as_mut_ptr().cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalidation_reports_whether_updates_may_be_in_flight() {
        let graphs = GraphRegistry::default();
        assert!(!graphs.invalidate_updates());
        graphs.mark_update_validated(7);
        assert!(graphs.invalidate_updates());
        assert!(!graphs.is_update_validated(7));
    }

    #[test]
    fn node_array_keeps_its_address() {
        let graphs = GraphRegistry::default();
        assert_eq!(graphs.store_node_array(1, 0, &[1, 2]), graphs.store_node_array(1, 0, &[3, 4]));
    }
}
