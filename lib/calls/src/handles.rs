//! The handles that the client tracks. Each has the ABI of the driver's pointer type.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Stream(pub usize);

impl Stream {
    /// Means [`Self::LEGACY`] or [`Self::PER_THREAD`], depending on the entry point.
    pub const DEFAULT: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Event(pub usize);

/// A `CUfunction` or a `CUkernel`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Function(pub usize);

/// Visits the handles among a call's arguments.
pub trait Visitor {
    fn stream(&mut self, _stream: &mut Stream) {}
    fn event(&mut self, _event: Event) {}
    fn function(&mut self, _function: Function) {}
}
