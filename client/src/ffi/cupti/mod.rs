//! CUPTI's functions. They take the place of those in the application's `libcupti.so`, which needs a local driver.

mod functions;
pub mod redirect;
pub mod runtime_hooks;
pub mod tracing;
