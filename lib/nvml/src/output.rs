//! Types and helpers for the output parameters of NVML functions.

use std::ffi::{CStr, c_char, c_void};

use nvml_wrapper_sys::bindings as sys;

use crate::error::Error;

/// Far more than the length of any list of instances, placements or processes.
const LIST_CAPACITY: u32 = 4096;
/// `NVML_DEVICE_NAME_V2_BUFFER_SIZE` and `NVML_DEVICE_UUID_V2_BUFFER_SIZE`.
const STRING_CAPACITY: u32 = 96;

pub type ListBuffer<T> = [T; LIST_CAPACITY as usize];
pub type StringBuffer = [c_char; STRING_CAPACITY as usize];

/// A device, a GPU instance or a compute instance. NVML creates handles, and validates those that it receives.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

/// The element count of an array parameter that is declared as a reference to one element.
#[repr(i32)]
pub enum One {
    Element = 1,
}

/// A C type that can be zero-initialized.
///
/// # Safety
/// The all-zero bit pattern must be a valid value of the type.
pub unsafe trait Zeroable: Copy {
    fn zeroed() -> Self {
        // SAFETY: the implementer guarantees that this value is valid.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! impl_zeroable {
    ($($type:ty),*) => {$(
        // SAFETY: the type contains only numbers and raw pointers.
        unsafe impl Zeroable for $type {}
    )*};
}

impl_zeroable!(u32, Handle, StringBuffer, sys::nvmlMemory_t, sys::nvmlProcessInfo_t, sys::nvmlGpuInstanceInfo_t);
impl_zeroable!(sys::nvmlGpuInstancePlacement_t, sys::nvmlGpuInstanceProfileInfo_v2_t);
impl_zeroable!(sys::nvmlComputeInstanceProfileInfo_t, u64, sys::nvmlPciInfo_t, sys::nvmlUtilization_t);
impl_zeroable!(sys::nvmlGpuFabricInfo_t, sys::nvmlFieldValue_t, sys::nvmlEventData_t);

/// Returns the value that `call` writes to its output parameter.
pub fn query_value<T: Zeroable>(call: impl FnOnce(&mut T) -> Result<(), Error>) -> Result<T, Error> {
    let mut value = T::zeroed();
    call(&mut value).map(|()| value)
}

/// Returns the elements that `call` writes. Its second parameter is the capacity on input and the length on output.
pub fn query_list<T: Zeroable>(
    call: impl FnOnce(&mut ListBuffer<T>, &mut u32) -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    let (mut buffer, mut count) = ([T::zeroed(); LIST_CAPACITY as usize], LIST_CAPACITY);
    call(&mut buffer, &mut count)?;
    Ok(buffer.into_iter().take(count as usize).collect())
}

/// Returns the NUL-terminated string that `call` writes. Its second parameter is the capacity.
pub fn query_string(call: impl FnOnce(&mut StringBuffer, u32) -> Result<(), Error>) -> Result<String, Error> {
    query_value(|buffer| call(buffer, STRING_CAPACITY)).map(decode_string)
}

/// Truncates `text` so that the buffer ends in NUL.
pub(crate) fn encode_string(text: &str) -> StringBuffer {
    let mut bytes = text.bytes().take(STRING_CAPACITY as usize - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0).cast_signed())
}

pub fn decode_string(buffer: StringBuffer) -> String {
    let bytes = buffer.map(c_char::cast_unsigned);
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// Maps a failure with `expected_status` to `None`.
pub fn none_if_status<T>(expected_status: u32, result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Call { status, .. }) if status == expected_status => Ok(None),
        other => other.map(Some),
    }
}

/// Calls `query` for each index below `count`, and skips the unused indices. Depending on its version, the driver
/// reports an unused index with `absent_status` or `NVML_ERROR_INVALID_ARGUMENT`.
pub fn collect_existing<T>(
    count: u32,
    absent_status: u32,
    query: impl Fn(u32) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let skipped_statuses = [absent_status, sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT];
    let results = (0..count).map(query);
    results
        .filter(|result| !matches!(result, Err(Error::Call { status, .. }) if skipped_statuses.contains(status)))
        .collect()
}
