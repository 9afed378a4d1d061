//! The role of each call argument in choosing a worker, in a client that uses several.
//!
//! Most handle types are aliases of integers, so a trait on the argument's type could not tell them apart. Instead the
//! table's macro resolves each argument's type a second time, with every alias shadowed by a distinct marker type, and
//! reads `RoleOf::<T>::ROLE`. One macro defines each alias together with its marker, so a rename changes both or fails
//! to compile.

use std::{marker::PhantomData, mem::offset_of};

use cudarc::driver::sys;

use crate::{
    arg::{In, InOut, Nested, Out, Raw},
    handles::{Event, Function, Stream},
    types::{LaunchConfig, Location, markers},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Has no effect on routing.
    Plain,
    Stream,
    /// Points to a structure with a stream at this offset.
    StreamAt(u8),
    /// A `CUkernel`, of which every worker has a copy, or a `CUfunction`, which belongs to one worker.
    Function,
    /// A library, in a call that refers to its code on the current device.
    Library,
    /// Any other handle that belongs to one worker.
    Object,
    /// An output that receives such a handle.
    CreatedObject,
    Address,
    Device,
    /// Points to a structure with a location at this offset.
    LocationAt(u8),
    /// Points to an array of locations with access flags. The next argument is its length.
    AccessList,
}

/// An argument's role, and its offset in the call's argument structure.
#[derive(Clone, Copy)]
pub struct ArgumentInfo {
    pub role: Role,
    pub offset: u8,
}

#[allow(clippy::cast_possible_truncation, reason = "the assertion is evaluated at compile time")]
const fn to_u8(offset: usize) -> u8 {
    assert!(offset <= u8::MAX as usize);
    offset as u8
}

impl ArgumentInfo {
    pub(crate) const fn new(role: Role, offset: usize) -> Self {
        Self { role, offset: to_u8(offset) }
    }
}

/// `RoleOf::<T>::ROLE` is the inherent constant for the types listed below, and [`DefaultRole::ROLE`] for any other.
pub(crate) struct RoleOf<T>(PhantomData<T>);

pub(crate) trait DefaultRole {
    const ROLE: Role = Role::Plain;
}

impl<T> DefaultRole for RoleOf<T> {}

macro_rules! assign_roles {
    ($($($type:ty),+ => $role:expr;)*) => {$($(
        impl RoleOf<$type> {
            pub(crate) const ROLE: Role = $role;
        }
    )+)*};
}

assign_roles! {
    Stream => Role::Stream;
    Raw<LaunchConfig>, Nested<LaunchConfig> => Role::StreamAt(to_u8(offset_of!(LaunchConfig, stream)));
    Function => Role::Function;
    markers::Library => Role::Library;
    markers::Context, markers::Handle, Event => Role::Object;
    Out<markers::Handle>, InOut<markers::Handle> => Role::CreatedObject;
    markers::Address => Role::Address;
    markers::Device => Role::Device;
    In<Location> => Role::LocationAt(0);
    In<sys::CUmemPoolProps> => Role::LocationAt(to_u8(offset_of!(sys::CUmemPoolProps, location)));
    In<sys::CUmemAllocationProp> => Role::LocationAt(to_u8(offset_of!(sys::CUmemAllocationProp, location)));
    In<markers::Access> => Role::AccessList;
}
