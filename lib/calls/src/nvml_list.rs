//! NVML's convention for lists: the caller passes a capacity, which the call replaces with the number of entries.

use crate::{
    arg::{InOut, Out},
    nvml_sys,
    status::Status,
};

pub const NVML_INVALID_ARGUMENT: Status = Status(nvml_sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT.cast_signed());
pub const NVML_INSUFFICIENT_SIZE: Status = Status(nvml_sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE.cast_signed());

/// Writes an output parameter. A null pointer gives NVML's error code, which differs from CUDA's.
///
/// # Safety
/// `output` is null or writable.
pub unsafe fn write_nvml_output<T>(output: *mut T, value: T) -> Result<(), Status> {
    // SAFETY: guaranteed by the caller.
    unsafe { Out(output).write(value) }.map_err(|_| NVML_INVALID_ARGUMENT)
}

/// Writes `items` to `list` and their number to `count`, which holds the capacity of `list` on entry.
///
/// # Safety
/// `count` is null or valid, and `list` is null or has that capacity.
pub unsafe fn write_nvml_list<T: Copy>(count: InOut<u32>, list: InOut<T>, items: &[T]) -> Result<(), Status> {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let capacity = count.read().map_err(|_| NVML_INVALID_ARGUMENT)?;
        write_nvml_output(count.0, items.len().try_into().unwrap_or(u32::MAX))?;
        if items.len() > if list.0.is_null() { 0 } else { capacity as usize } {
            return Err(NVML_INSUFFICIENT_SIZE);
        }
        Out(list.0).write_elements(items.iter().copied())
    }
}

/// Calls `query` with a growing capacity until the whole list fits.
///
/// # Safety
/// `query` follows the convention, and zero bytes are a valid `T`.
pub unsafe fn query_nvml_list<T>(query: impl Fn(InOut<u32>, InOut<T>) -> Result<(), Status>) -> Result<Vec<T>, Status> {
    let mut count = 0;
    loop {
        // The list can grow between two calls.
        count += 64;
        // SAFETY: guaranteed by the caller.
        let mut list: Vec<T> = (0..count).map(|_| unsafe { std::mem::zeroed() }).collect();
        match query((&mut count).into(), InOut(list.as_mut_ptr())) {
            Err(NVML_INSUFFICIENT_SIZE) => {}
            result => {
                list.truncate(count as usize);
                return result.map(|()| list);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn query_returns_a_list_of_any_length() {
        for len in [0, 1, 64, 65, 1000] {
            let expected: Vec<u32> = (0..len).collect();
            // SAFETY: the two functions follow the convention.
            let actual = unsafe { query_nvml_list(|count, list| write_nvml_list(count, list, &expected)) };
            assert_eq!(actual, Ok(expected));
        }
    }
}
