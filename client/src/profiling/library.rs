//! Finds the CUPTI library of this process, which the workers then run.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use libloading::Library;

pub struct CuptiLibrary {
    pub path: PathBuf,
    library: Library,
}

/// Returns the paths of the CUPTI libraries that this process has loaded.
pub fn list_loaded_paths() -> Vec<PathBuf> {
    unsafe extern "C" fn visit_object(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        let path = Path::new(OsStr::from_bytes(CStr::from_ptr((*object).dlpi_name).to_bytes()));
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libcupti")) {
            (*paths.cast::<Vec<PathBuf>>()).push(path.into());
        }
        0
    }
    let mut paths = Vec::new();
    // SAFETY: the callback receives the address of `paths`.
    unsafe { libc::dl_iterate_phdr(Some(visit_object), (&raw mut paths).cast()) };
    paths
}

/// Loads the newest installed CUPTI that a driver for `cuda_version` can run, unless the process has one.
pub fn load_installed_library(cuda_version: i32) {
    let toolkit = std::env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from);
    let directories = [PathBuf::new(), toolkit.join("lib64"), toolkit.join("extras/CUPTI/lib64")];
    let names = (12..=cuda_version / 1000).rev().map(|major| format!("libcupti.so.{major}"));
    let mut paths = names.flat_map(|name| directories.clone().map(|directory| directory.join(&name)));
    if list_loaded_paths().is_empty() {
        std::mem::forget(paths.find_map(CuptiLibrary::open));
    }
}

impl CuptiLibrary {
    pub fn open(path: PathBuf) -> Option<Self> {
        // SAFETY: CUPTI's initializers have no preconditions.
        Some(Self { library: unsafe { Library::new(path.as_os_str()) }.ok()?, path })
    }

    pub fn find_function(&self, name: &str) -> Option<*mut u8> {
        // SAFETY: the symbol is only read as an address.
        unsafe { self.library.get(name) }.ok().map(|address| *address)
    }
}
