//! NVML's return codes.

use std::{ffi::CStr, panic::AssertUnwindSafe};

use outboard_calls::{Status, nvml_sys};

/// An `nvmlReturn_t` other than `NVML_SUCCESS`.
#[derive(Clone, Copy)]
pub struct NvmlError(pub u32);

pub type NvmlResult<T = ()> = Result<T, NvmlError>;

impl NvmlError {
    pub const DRIVER_NOT_LOADED: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED);
    pub const FUNCTION_NOT_FOUND: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND);
    pub const GPU_IS_LOST: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST);
    pub const INVALID_ARGUMENT: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT);
    pub const NOT_FOUND: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND);
    pub const NOT_SUPPORTED: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED);
    pub const UNINITIALIZED: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_UNINITIALIZED);
    pub const UNKNOWN: Self = Self(nvml_sys::nvmlReturn_enum_NVML_ERROR_UNKNOWN);
}

impl From<Status> for NvmlError {
    fn from(status: Status) -> Self {
        Self(status.0.cast_unsigned())
    }
}

/// Runs the body of an exported function and returns its `nvmlReturn_t`. A panic becomes `NVML_ERROR_UNKNOWN`.
#[inline(never)]
pub fn serve_nvml_call(body: &dyn Fn() -> NvmlResult) -> u32 {
    std::panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(NvmlError::UNKNOWN)).err().map_or(0, |error| error.0)
}

pub fn get_error_string(code: u32) -> &'static CStr {
    match code {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        4 => c"Insufficient Permissions",
        5 => c"Already Initialized",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        8 => c"Insufficient External Power",
        9 => c"Driver Not Loaded",
        10 => c"Timeout",
        13 => c"Function Not Found",
        15 => c"GPU is lost",
        16 => c"GPU requires reset",
        18 => c"Driver/library version mismatch",
        19 => c"In use by another client",
        20 => c"Insufficient Memory",
        21 => c"No data",
        25 => c"Argument version mismatch",
        _ => c"Unknown Error",
    }
}
