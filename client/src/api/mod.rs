//! The handlers that the call table names. A call without a handler goes to [`nested::forward`].

pub mod batch;
pub mod callback;
pub mod capture;
pub mod context;
pub mod copy;
pub mod device;
pub mod device_memory;
pub mod event;
pub mod graph;
pub mod ipc;
pub mod kernel;
pub mod launch;
mod launch_arguments;
pub mod linker;
pub mod logs;
pub mod managed;
pub mod memcpy_node;
pub mod memset;
pub mod module;
pub mod nested;
pub mod node_params;
pub mod occupancy;
pub mod pinned;
pub mod pitched;
pub mod pointer;
pub mod primary_context;
pub mod stream;
