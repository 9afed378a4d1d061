//! NVIDIA's libraries, called through the entries of the call table.
//!
//! Handles are plain integers here. The driver validates them as it does for a local program, and the safe functions
//! of this module make no stronger guarantee about a stale handle.

pub(crate) mod channels;
mod cupti;
mod ioctl;
mod library;
mod nvml;
pub(crate) mod object_sharing;
mod queries;
pub(crate) mod virtual_memory;

pub(crate) use cupti::{CUPTI_ERROR_NOT_SUPPORTED, Cupti};
pub use library::{call, get_version, init_cuda, init_nvml, query};
pub(crate) use library::{get_library_directory, invoke, is_implemented, load_calls, load_library, start_cuda};
pub(crate) use nvml::MEMORY_QUERY_CALLS;
pub use nvml::NvmlDevice;
pub(crate) use queries::*;
