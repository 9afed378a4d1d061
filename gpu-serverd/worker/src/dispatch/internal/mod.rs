//! The handlers of `outboard_calls::table::INTERNAL`, which the worker implements itself.
//!
//! Every handler is an `unsafe fn(&Services, C)`. Its safety contract is that of a hook: see [`HookTable`].

mod broker;
mod host_memory;
mod introspection;
mod profiling;
mod session;

use outboard_calls::table::*;

use super::hook_table::HookTable;

macro_rules! define_registration {
    ($($name:ident [$($symbol:ident)*] ($($arguments:tt)*) ($handler:path))*) => {
        pub fn register_handlers(hooks: &mut HookTable) {$(
            // SAFETY: see `HookTable` for the pointers that a hook receives.
            hooks.register(|services, _, call: $name| unsafe { $handler(services, call) });
        )*}
    };
}

outboard_calls::internal_calls!(define_registration);
