//! The pointer types that C callers pass. The caller guarantees that each is null or valid.

use std::ffi::{CStr, c_char};

use crate::error::{INVALID_VALUE, Result, Status, require};

/// An opaque driver object. No value is issued twice.
pub type Handle = usize;

/// A `CUdeviceptr` or a host pointer. They share one address space.
pub type Address = usize;

/// An output parameter.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    #[cfg(test)]
    pub fn new(destination: &mut T) -> Self {
        Self(destination)
    }

    /// Wraps a pointer that was read from one of the caller's arrays.
    pub fn from_address(address: Address) -> Self {
        Self(address as *mut T)
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Status {
        self.set_slice(&[value])
    }

    /// Writes an optional output.
    pub fn set_if_non_null(self, value: T) {
        let _ = self.set(value);
    }

    pub fn set_slice(self, values: &[T]) -> Status {
        require(!self.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller's buffer holds as many values as the call is documented to write. It may be unaligned.
        unsafe { self.0.cast::<u8>().copy_from_nonoverlapping(values.as_ptr().cast(), size_of_val(values)) };
        Ok(())
    }
}

impl Out<u8> {
    /// Writes `text` and a NUL, truncated to `capacity` bytes.
    pub fn set_string(self, text: &str, capacity: usize) -> Status {
        let length = text.len().min(capacity.checked_sub(1).ok_or(INVALID_VALUE)?);
        self.set_slice(&[&text.as_bytes()[..length], &[0]].concat())
    }
}

/// A NUL-terminated string.
#[repr(transparent)]
pub struct CStrPtr(*const c_char);

impl CStrPtr {
    #[cfg(test)]
    pub fn new(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }

    pub fn get(&self) -> Result<&CStr> {
        require(!self.0.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller's string is NUL-terminated and outlives the call.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }
}

/// An input parameter: one value, or an array whose length follows from another argument or from its contents.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    #[cfg(test)]
    pub const NULL: Self = Self(std::ptr::null());

    #[cfg(test)]
    pub fn new(items: &[T]) -> Self {
        Self(items.as_ptr())
    }

    /// Wraps a pointer that was read from one of the caller's structures.
    pub fn from_address(address: Address) -> Self {
        Self(address as *const T)
    }

    pub fn address(self) -> Address {
        self.0 as Address
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn read(self) -> Result<T> {
        self.get(0)
    }

    pub fn get(self, index: usize) -> Result<T> {
        require(!self.is_null(), INVALID_VALUE)?;
        // SAFETY: `index` is within the length that the call's contract gives the array.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn to_vec(self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.get(index)).collect()
    }
}
