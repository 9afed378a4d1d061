//! The description of a call, and the macros that generate code from the table's entries.

use std::ffi::c_void;

use crate::{frame::Frame, handles::Visitor, role::ArgumentInfo, status::Status};

/// A call's usual cost. A call of any class makes a round trip when only the driver can determine its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "spelled as in the table and the manual")]
pub enum Class {
    /// No message.
    local,
    /// A round trip on first use.
    cached,
    /// A message without a reply.
    posted,
    /// A round trip.
    blocking,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct CallFlags: u8 {
        /// Does not depend on queued requests. Other calls wait for earlier requests on their stream or event, or for
        /// all earlier requests if they have neither. Every cached call is unordered.
        const UNORDERED = 1;
        /// Can report that GPU work has finished, so that work's writes to host memory must be visible.
        const SYNC = 2;
        /// Changes the results of cached calls.
        const INVALIDATES_CACHE = 4;
        /// Changes or destroys a graph, which posted updates may still have to read.
        const MODIFIES_GRAPH = 8;
        /// Gives the GPU work although it has no stream argument.
        const IMPLICIT_STREAM = 16;
        /// With valid arguments, succeeds on a stream that is being captured.
        const CAPTURABLE = 32;
        /// Shares device memory with another process.
        const SHARES_MEMORY = 64;
    }
}

/// One symbol that the client exports.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub name: &'static str,
    /// The first CUDA version for which `cuGetProcAddress` returns this symbol.
    pub since_version: i32,
}

impl Symbol {
    /// Whether a null stream means the calling thread's default stream.
    pub const fn is_per_thread(symbol: &str) -> bool {
        matches!(symbol.as_bytes(), [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'])
    }

    /// The name without its suffixes, as `cuGetProcAddress` takes it.
    pub fn base_name(&self) -> &'static str {
        self.name.split('_').next().unwrap_or_default()
    }
}

pub struct CallInfo {
    /// Identifies the call on the wire. It never changes and is never reused.
    pub id: u16,
    pub class: Class,
    pub flags: CallFlags,
    /// The symbol that the worker calls, followed by the aliases that the client also exports.
    pub symbols: &'static [Symbol],
    pub arguments: &'static [ArgumentInfo],
    pub arguments_size: usize,
    /// Calls `function`, which has this call's signature, with the argument structure at `arguments`.
    pub invoke: unsafe fn(function: *const c_void, arguments: *const u8) -> Status,
}

impl CallInfo {
    pub fn symbol(&self) -> &'static str {
        self.symbols[0].name
    }
}

/// Symbols that exist only to return `CUDA_ERROR_NOT_SUPPORTED`.
pub struct UnsupportedGroup {
    pub reason: &'static str,
    pub symbols: &'static [Symbol],
}

/// A call's arguments, laid out as a C structure.
pub trait Call: Copy {
    const INFO: &'static CallInfo;

    /// Writes the arguments and the data that they point to into a frame that has just been reset.
    ///
    /// # Safety
    /// Each pointer meets the call's documented requirements.
    unsafe fn pack(self, frame: &mut Frame) -> Result<(), Status>;

    fn visit(&mut self, visitor: &mut impl Visitor);
}

impl Frame {
    /// Resets the frame and packs `call` into it.
    ///
    /// # Safety
    /// Each pointer in `call` meets the call's documented requirements, until [`Self::unpack`].
    #[inline]
    pub unsafe fn start<C: Call>(&mut self, call: C) -> Result<(), Status> {
        self.reset(C::INFO.id, size_of::<C>());
        // SAFETY: guaranteed by the caller.
        unsafe { call.pack(self) }
    }
}

/// Declares the calls of one API area. An entry has the form
///
/// ```text
/// ID CLASS symbol @VERSION | other_symbol @VERSION (name: Type, name: Type = element count) [FLAGS] => handler;
/// ```
///
/// A pointer's type gives its direction. Without a handler, the client uses the default behavior of the class. The
/// area's name becomes a macro that passes all entries to a callback macro, with which the client defines its exports.
macro_rules! calls {
    ($area:ident: $(
        $id:literal $class:ident $name:ident @$since:literal $(| $alias:ident @$alias_since:literal)*
        ($($arguments:tt)*) $([$($flag:ident)*])? $(=> $handler:path)?;
    )*) => {
        $($crate::call::declare_call! {
            $id $class $name [$name @$since $($alias @$alias_since)*] [$($($flag)*)?] $($arguments)*
        })*

        pub(super) const CALLS: &[&$crate::CallInfo] = &[$(<$name as $crate::Call>::INFO),*];

        #[macro_export]
        macro_rules! $area {
            ($callback:ident) => { $callback! { $($name [$name $($alias)*] ($($arguments)*) ($($handler)?))* } };
        }
    };
}

macro_rules! declare_call {
    ($id:literal $class:ident $name:ident [$($symbol:ident @$since:literal)*] [$($flag:ident)*]
     $($argument:ident: $type:ty $(= $count:expr)?),* $(,)?) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        #[allow(non_camel_case_types)]
        pub struct $name {
            $(pub $argument: $type),*
        }

        #[allow(unused_variables, unused_unsafe, clippy::cast_sign_loss, clippy::unnecessary_cast)]
        impl $crate::Call for $name {
            const INFO: &'static $crate::CallInfo = &$crate::CallInfo {
                id: $id,
                class: $crate::Class::$class,
                flags: $crate::CallFlags::empty()$(.union($crate::CallFlags::$flag))*,
                symbols: &[$($crate::Symbol { name: stringify!($symbol), since_version: $since }),*],
                arguments: {
                    #[allow(unused_imports)]
                    use $crate::{role::{DefaultRole, RoleOf}, types::markers::*};
                    &[$($crate::ArgumentInfo::new(RoleOf::<$type>::ROLE, std::mem::offset_of!(Self, $argument))),*]
                },
                arguments_size: size_of::<Self>(),
                // SAFETY: the caller of `invoke` guarantees the signature and a valid, aligned argument structure.
                invoke: |function, arguments| unsafe {
                    let Self { $($argument),* } = arguments.cast::<Self>().read();
                    std::mem::transmute::<*const std::ffi::c_void, unsafe extern "C" fn($($type),*) -> $crate::Status>(function)($($argument),*)
                },
            };

            #[inline]
            unsafe fn pack(self, frame: &mut $crate::Frame) -> Result<(), $crate::Status> {
                let Self { $($argument),* } = self;
                // SAFETY: guaranteed by the caller.
                unsafe {
                    $($crate::Arg::pack($argument, frame, $crate::slot!(Self, $argument), 1 $(* ($count) as usize)?)?;)*
                }
                Ok(())
            }

            #[inline]
            fn visit(&mut self, visitor: &mut impl $crate::Visitor) {
                $($crate::Arg::visit(&mut self.$argument, visitor);)*
            }
        }
    };
}

/// The offset in a frame of one argument of a call.
#[macro_export]
macro_rules! slot {
    ($call:ty, $argument:ident) => {
        $crate::wire::ARGUMENTS_OFFSET + std::mem::offset_of!($call, $argument)
    };
}

/// Declares the unsupported symbols, in groups with a common reason.
macro_rules! unsupported_calls {
    ($area:ident: $($reason:literal: $($symbol:ident @$since:literal)*;)*) => {
        pub const UNSUPPORTED: &[$crate::UnsupportedGroup] = &[$($crate::UnsupportedGroup {
            reason: $reason,
            symbols: &[$($crate::Symbol { name: stringify!($symbol), since_version: $since }),*],
        }),*];

        #[macro_export]
        macro_rules! $area {
            ($callback:ident) => { $callback! { $($($symbol $reason)*)* } };
        }
    };
}

pub(crate) use calls;
pub(crate) use declare_call;
pub(crate) use unsupported_calls;
