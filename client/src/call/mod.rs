//! The context of one call, and the operations that the layers above build on.

pub mod call_context;
pub mod capture_state;
pub mod dispatch;
pub mod kernel_info;
pub mod localize;
pub mod remote;
pub mod resource_callbacks;
mod sending;
pub mod stream_actions;
pub mod worker_set;
