//! Loads libibverbs on first use, so that programs also start where it is not installed.

use std::{
    ffi::c_void,
    sync::{
        LazyLock,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

use ibverbs_sys as sys;

use crate::error::Error;

const LIBRARY_NAME: &str = "libibverbs.so.1";

unsafe extern "C" {
    /// The target of each stub that `build.rs` generates, in the order of `functions.txt`.
    static outboard_verbs_addresses: [AtomicPtr<c_void>; 0];
}

/// Proves that the functions of `functions.txt` can be called, through `ibverbs` or `ibverbs_sys`.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    /// Whether the kernel gives a forked child its own copy of registered pages.
    pub copies_on_fork: bool,
}

pub(crate) fn load_library() -> Result<Library, Error> {
    // SAFETY: the table has an entry for each name, and the two functions that are called take no arguments.
    static LIBRARY: LazyLock<Result<Library, Error>> = LazyLock::new(|| unsafe {
        let loaded = Box::leak(Box::new(libloading::Library::new(LIBRARY_NAME).map_err(|_| Error::NoLibrary)?));
        let table = (&raw const outboard_verbs_addresses).cast::<AtomicPtr<c_void>>();
        for (index, name) in include_str!("functions.txt").lines().enumerate() {
            (*table.add(index)).store(*loaded.get(name).map_err(|_| Error::MissingSymbol(name))?, Relaxed);
        }
        // rdma-core has this function from version 35.
        let fork_status = loaded.get::<unsafe extern "C" fn() -> sys::ibv_fork_status>("ibv_is_fork_initialized");
        let copies_on_fork = fork_status.is_ok_and(|get_status| get_status() == sys::IBV_FORK_UNNEEDED);
        // Without either, copy-on-write after a fork would give the parent new pages while the adapter uses the old ones.
        if copies_on_fork || sys::ibv_fork_init() == 0 {
            Ok(Library { copies_on_fork })
        } else {
            Err(Error::ForkUnsafe)
        }
    });
    LIBRARY.clone()
}
