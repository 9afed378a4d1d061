//! Initialization, the version, and error strings.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use crate::abi::Out;
use crate::attributes::CUDA_VERSION;
use crate::error::*;
use crate::machine::{VISIBLE_DEVICES, is_fabric_ready};
use crate::state::initialize_driver;

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: u32) -> Status {
    require(flags == 0, INVALID_VALUE)?;
    require(is_fabric_ready(), SYSTEM_NOT_READY)?;
    require(!VISIBLE_DEVICES.is_empty(), NO_DEVICE)?;
    initialize_driver();
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    version.set(CUDA_VERSION)
}

struct StatusStrings {
    status: Status,
    name: CString,
    description: CString,
}

static STATUS_STRINGS: LazyLock<Vec<StatusStrings>> = LazyLock::new(|| {
    let to_c_string = |text: String| CString::new(text).expect("error names contain no NUL");
    let errors = ERROR_NAMES.iter().map(|&(error, name)| StatusStrings {
        status: Err(error),
        name: to_c_string(format!("CUDA_ERROR_{name}")),
        description: to_c_string(name.to_lowercase().replace('_', " ")),
    });
    let success = StatusStrings { status: Ok(()), name: c"CUDA_SUCCESS".into(), description: c"no error".into() };
    errors.chain([success]).collect()
});

fn write_status_string(status: Status, out: Out<*const c_char>, select: fn(&StatusStrings) -> &CString) -> Status {
    let strings = STATUS_STRINGS.iter().find(|strings| strings.status == status);
    out.set(strings.map_or(std::ptr::null(), |strings| select(strings).as_ptr()))?;
    require(strings.is_some(), INVALID_VALUE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(status: Status, name: Out<*const c_char>) -> Status {
    write_status_string(status, name, |strings| &strings.name)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(status: Status, description: Out<*const c_char>) -> Status {
    write_status_string(status, description, |strings| &strings.description)
}
