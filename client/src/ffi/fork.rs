//! Gives a forked child the contents of pinned and registered memory. It inherits the pages, but not the pager.

use std::{any::Any, cell::RefCell};

use crate::call::worker_set::WorkerSet;

thread_local! {
    /// The guards of the fork that this thread is making.
    static GUARDS: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

pub fn prepare_fork(workers: &'static WorkerSet) {
    let paging = workers.connections.iter().filter(|worker| worker.memory.is_cache_started());
    let _ = GUARDS.try_with(|guards| {
        guards.replace(paging.map(|worker| Box::new(worker.memory.cache.prepare_fork()) as _).collect())
    });
}

pub extern "C" fn resume_parent() {
    let _ = GUARDS.try_with(RefCell::take);
}

pub extern "C" fn resume_child() {
    let _ = GUARDS.try_with(|guards| std::mem::forget(guards.take()));
}
