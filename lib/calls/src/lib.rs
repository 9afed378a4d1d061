//! The table of all CUDA and NVML calls, and the messages that carry them.
//!
//! The client's exports, the encoding, the worker's dispatch, `cuGetProcAddress` and the manual's list of calls are all
//! derived from [`table`].

pub mod activity;
mod arg;
mod call;
mod frame;
mod handles;
pub mod manual;
pub mod nvml_list;
mod relocation;
mod role;
mod status;
pub mod table;
#[cfg(test)]
mod tests;
pub mod types;
mod visible;
pub mod wire;

pub use arg::{Arg, CStrPtr, In, InOut, Nested, Out, Raw, Versioned};
pub use call::{Call, CallFlags, CallInfo, Class, Symbol, UnsupportedGroup};
pub use cudarc::driver::sys;
pub use frame::{DeferredStruct, Frame, SpilledFrame};
pub use handles::{Event, Function, Stream, Visitor};
pub use nvml_wrapper_sys::bindings as nvml_sys;
pub use role::{ArgumentInfo, Role};
pub use status::Status;
pub use types::StructKind;
pub use visible::{VISIBLE_DEVICES, parse_visible_devices};
