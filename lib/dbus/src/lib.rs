//! The D-Bus interfaces of a node, and the mutual-TLS gateway through which other machines reach them.
//!
//! An interface object holds no state. It reads properties from a `watch` channel, and forwards each method call to its
//! daemon as a `Request`.
//!
//! A method with several results returns a tuple, because zbus declares a struct as one argument but sends it as several.

pub mod fabric;
pub mod gateway;
pub mod gpu;
mod introspection;
pub mod node;
mod policy;
mod relay;
mod remote;
mod service;
pub mod upgrade;
pub mod vm;
pub mod vm_storage;

pub use introspection::serve_parent_introspection;
pub use remote::{Error, Remote};
pub use service::{ROOT_PATH, Reply};
/// The zbus version that this crate's types use.
pub use zbus;
