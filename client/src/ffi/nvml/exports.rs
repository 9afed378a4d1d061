//! NVML's exported symbols, which are generated from the call table.

#![allow(non_snake_case, reason = "the symbols have NVML's names")]

use outboard_calls::table::{self, prelude::*};

use crate::ffi::nvml::{errors, export_table, forwarding, identity, processes};

macro_rules! export_calls {
    ($($name:ident [$($symbol:ident)*] $arguments:tt $handler:tt)*) => {
        $($(export_calls!(@ $symbol $name $arguments $handler);)*)*
    };
    (@ $symbol:ident $name:ident $arguments:tt ()) => {
        export_calls!(@ $symbol $name $arguments (forwarding::forward));
    };
    (@ $symbol:ident $name:ident ($($argument:ident: $kind:ty $(= $count:expr)?),*) ($handler:path)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $kind),*) -> u32 {
            errors::serve_nvml_call(&|| $handler(table::$name { $($argument),* }))
        }
    };
}

outboard_calls::nvml_calls!(export_calls);

/// Implemented locally, because it is needed most when no server is reachable.
#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    errors::get_error_string(code).as_ptr()
}
