//! The process's handle on `libnvidia-ml.so.1`.

use std::ffi::OsStr;
use std::sync::OnceLock;

use libloading::Library;

use crate::error::Error;

/// Loads NVML from the library search path, unless it is loaded already. A failure is not cached, so a later call finds
/// a driver that was installed in the meantime.
pub fn load_library() -> Result<&'static Library, Error> {
    load_library_from("libnvidia-ml.so.1".as_ref())
}

/// Like [`load_library`], but the first successful call loads `path`.
pub fn load_library_from(path: &OsStr) -> Result<&'static Library, Error> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    // SAFETY: NVML's initializers have no preconditions, and the library is never unloaded.
    let library = unsafe { Library::new(path) }.map_err(Error::Load)?;
    Ok(LIBRARY.get_or_init(|| library))
}
