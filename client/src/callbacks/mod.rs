//! Functions that run in this process when the driver in the worker calls back.
//!
//! The driver calls a trampoline in the worker with a callback id. For a stream callback, the trampoline blocks the
//! stream until the client has run the function that is registered under that id.

pub mod barriers;
pub mod dispatcher;
pub mod listeners;
pub mod registry;
