//! Argument types. Each has the ABI of the C type that it represents, and defines how it is serialized.

use std::{
    ffi::{CStr, c_char},
    marker::PhantomData,
    ptr,
};

use crate::{
    frame::{DeferredStruct, Frame},
    handles::{Event, Function, Stream, Visitor},
    status::Status,
    types,
};

pub trait Arg: Copy {
    /// Writes the argument at offset `slot` of `frame`. A pointer also appends the `count` elements that it points to.
    ///
    /// # Safety
    /// A pointer is null or valid for `count` elements, until the reply has been unpacked.
    #[inline]
    unsafe fn pack(self, frame: &mut Frame, slot: usize, _count: usize) -> Result<(), Status> {
        frame.set(slot, self);
        Ok(())
    }

    #[inline]
    fn visit(&mut self, _visitor: &mut impl Visitor) {}
}

impl Arg for u8 {}
impl Arg for u16 {}
impl Arg for u32 {}
impl Arg for i32 {}
impl Arg for u64 {}
impl Arg for usize {}
impl Arg for f32 {}
impl Arg for types::Location {}
impl Arg for types::IpcHandle {}
impl Arg for types::HostFn {}
impl Arg for types::LogFn {}
impl Arg for types::NotificationFn {}
impl Arg for types::StreamCallback {}
impl Arg for types::SharedMemoryFn {}

impl Arg for Stream {
    #[inline]
    fn visit(&mut self, visitor: &mut impl Visitor) {
        visitor.stream(self);
    }
}

impl Arg for Event {
    #[inline]
    fn visit(&mut self, visitor: &mut impl Visitor) {
        visitor.event(*self);
    }
}

impl Arg for Function {
    #[inline]
    fn visit(&mut self, visitor: &mut impl Visitor) {
        visitor.function(*self);
    }
}

macro_rules! pointers {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        pub struct $name<T>(pub *mut T);

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl<T> $name<T> {
            pub const NULL: Self = Self(ptr::null_mut());

            /// Reads the value. Returns `INVALID_VALUE` for a null pointer.
            ///
            /// # Safety
            /// The pointer is null or valid.
            pub unsafe fn read(self) -> Result<T, Status> {
                // SAFETY: guaranteed by the caller.
                (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() }).ok_or(Status::INVALID_VALUE)
            }

            /// Borrows `count` values. Returns `INVALID_VALUE` for a null pointer unless `count` is 0.
            ///
            /// # Safety
            /// The pointer is null or valid for `count` values, which are not modified during `'a`.
            pub unsafe fn slice<'a>(self, count: usize) -> Result<&'a [T], Status> {
                match count {
                    0 => Ok(&[]),
                    _ if self.0.is_null() => Err(Status::INVALID_VALUE),
                    // SAFETY: guaranteed by the caller.
                    _ => Ok(unsafe { std::slice::from_raw_parts(self.0, count) }),
                }
            }
        }

        impl<T> From<&mut T> for $name<T> {
            fn from(value: &mut T) -> Self {
                Self(value)
            }
        }
    )*};
}

pointers! {
    /// Points to values that the driver reads.
    In,
    /// Points to values that the driver writes. They are unchanged if the call fails.
    Out,
    /// Points to values that the driver reads and may write, even if the call fails.
    InOut,
    /// A pointer whose meaning depends on other arguments. The call's handler packs it.
    Raw,
}

impl<T> From<&T> for In<T> {
    fn from(value: &T) -> Self {
        Self(ptr::from_ref(value).cast_mut())
    }
}

impl<T> From<&[T]> for In<T> {
    fn from(values: &[T]) -> Self {
        Self(values.as_ptr().cast_mut())
    }
}

impl<T> Out<T> {
    /// Writes the output. Returns `INVALID_VALUE` for a null pointer.
    ///
    /// # Safety
    /// The pointer is null or valid.
    pub unsafe fn write(self, value: T) -> Result<(), Status> {
        // SAFETY: guaranteed by the caller.
        (!self.0.is_null()).then(|| unsafe { self.0.write_unaligned(value) }).ok_or(Status::INVALID_VALUE)
    }

    /// Writes `values` to consecutive elements.
    ///
    /// # Safety
    /// The pointer is null, or valid for that many writes.
    pub unsafe fn write_elements(self, values: impl IntoIterator<Item = T>) -> Result<(), Status> {
        let mut values = values.into_iter().enumerate();
        // SAFETY: guaranteed by the caller. A null pointer fails at the first element.
        values.try_for_each(|(index, value)| unsafe { Out(self.0.wrapping_add(index)).write(value) })
    }

    /// Writes an optional output.
    ///
    /// # Safety
    /// The pointer is null or valid.
    pub unsafe fn write_if_non_null(self, value: T) {
        // SAFETY: guaranteed by the caller.
        let _ = unsafe { self.write(value) };
    }
}

impl<T> Arg for In<T> {
    #[inline]
    unsafe fn pack(self, frame: &mut Frame, slot: usize, count: usize) -> Result<(), Status> {
        // SAFETY: guaranteed by the caller.
        unsafe { frame.add_input(slot, self.0, count) }.map(drop)
    }
}

impl<T> Arg for Out<T> {
    #[inline]
    unsafe fn pack(self, frame: &mut Frame, slot: usize, count: usize) -> Result<(), Status> {
        // SAFETY: guaranteed by the caller.
        unsafe { frame.add_output(slot, self.0, count) }.map(drop)
    }
}

impl<T> Arg for InOut<T> {
    unsafe fn pack(self, frame: &mut Frame, slot: usize, count: usize) -> Result<(), Status> {
        // SAFETY: guaranteed by the caller.
        unsafe { frame.add_in_out(slot, self.0, count) }.map(drop)
    }
}

impl<T> Arg for Raw<T> {
    #[inline]
    unsafe fn pack(self, _: &mut Frame, _: usize, _: usize) -> Result<(), Status> {
        Ok(())
    }
}

/// A NUL-terminated string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct CStrPtr(pub *const c_char);

impl CStrPtr {
    /// # Safety
    /// The pointer is null or a valid string.
    pub unsafe fn read<'a>(self) -> Result<&'a CStr, Status> {
        // SAFETY: guaranteed by the caller.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }).ok_or(Status::INVALID_VALUE)
    }
}

impl Arg for CStrPtr {
    unsafe fn pack(self, frame: &mut Frame, slot: usize, _: usize) -> Result<(), Status> {
        // SAFETY: guaranteed by the caller.
        unsafe { frame.add_input(slot, self.0, self.read().map_or(0, |text| text.count_bytes() + 1)) }.map(drop)
    }
}

/// Points to an NVML structure that starts with a version field, whose low 24 bits hold the structure's size.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Versioned(pub InOut<u32>);

impl Arg for Versioned {
    unsafe fn pack(self, frame: &mut Frame, slot: usize, _: usize) -> Result<(), Status> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.0.pack(frame, slot, (self.0.read().unwrap_or(0) as usize & 0xff_ffff).div_ceil(4).max(1)) }
    }
}

/// Points to a [`types::NestedStruct`]. The client packs it, because that can require its kernel and memory state.
#[repr(transparent)]
pub struct Nested<T>(pub *mut u8, PhantomData<T>);

impl<T> Clone for Nested<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Nested<T> {}

impl<T> Nested<T> {
    pub const NULL: Self = Self(ptr::null_mut(), PhantomData);

    pub fn new(structure: *const T) -> Self {
        Self(structure.cast_mut().cast(), PhantomData)
    }

    pub fn pointer(self) -> In<T> {
        In(self.0.cast())
    }
}

impl<T: types::NestedStruct> Arg for Nested<T> {
    unsafe fn pack(self, frame: &mut Frame, slot: usize, _: usize) -> Result<(), Status> {
        if !self.0.is_null() {
            frame.push_deferred(DeferredStruct { shape: T::KIND, slot, pointer: self.0 });
        }
        Ok(())
    }
}
