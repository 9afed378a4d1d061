//! Runs one request: through a hook if its call has one, and otherwise directly on the driver.

mod dispatcher;
mod hook_table;
mod internal;
mod ipc_hooks;
mod launch_hooks;
mod nvml_hooks;
mod quota_hooks;
mod swap_hooks;

pub use dispatcher::Dispatcher;
