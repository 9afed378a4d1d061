//! The names that the table's entries use. Code that expands the entries imports these too.

pub use std::ffi::c_char;

pub use cudarc::driver::sys;
pub use nvml_wrapper_sys::bindings as nvml_sys;

pub use crate::{
    activity::GraphEvent,
    arg::{CStrPtr, In, InOut, Nested, Out, Raw, Versioned},
    handles::{Event, Function, Stream},
    status::Status,
    types::*,
};
