//! Loads NVIDIA's management library, and provides checked bindings for its device, health and MIG functions.

mod error;
mod loader;
mod output;
mod session;

pub use error::{Error, check_status};
pub use loader::{load_library, load_library_from};
pub use nvml_wrapper_sys::bindings as sys;
pub use output::{Handle, One, collect_existing, decode_string, none_if_status, query_list, query_string, query_value};
pub use session::Nvml;
