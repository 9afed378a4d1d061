//! The library's exported symbols, which are generated from the call table, and `cuGetProcAddress`.

#![allow(non_snake_case, reason = "the symbols have CUDA's names")]

use std::sync::LazyLock;

use outboard_calls::{
    Call,
    table::{self, cuGetProcAddress, cuGetProcAddress_v2, prelude::*},
};
use rustc_hash::FxHashMap;

use crate::{
    api::*,
    error::CudaResult,
    ffi::{
        entry::{EntryPoint, PreInit, catch_panic, serve_call},
        export_tables::tables,
        globals::PROCESS,
        startup,
        symbol_table::SymbolTable,
    },
};

/// Lets a server detect that it has loaded this client instead of the real driver.
#[unsafe(no_mangle)]
extern "C" fn outboardClient() {}

macro_rules! export_calls {
    ($($name:ident [$($symbol:ident)*] $arguments:tt $handler:tt)*) => {
        $($(export_calls!(@ $symbol $name $arguments $handler);)*)*

        pub fn list_addresses() -> Vec<(&'static str, usize)> {
            vec![$($((stringify!($symbol), $symbol as *const () as usize),)*)*]
        }
    };
    (@ $symbol:ident $name:ident $arguments:tt ()) => { export_calls!(@ $symbol $name $arguments (nested::forward)); };
    (@ $symbol:ident $name:ident ($($argument:ident: $kind:ty $(= $count:expr)?),*) ($handler:path)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $kind),*) -> Status {
            let entry = const { &EntryPoint::new(<table::$name as Call>::INFO, stringify!($symbol)) };
            let mut call = table::$name { $($argument),* };
            serve_call(entry, (&raw mut call).cast(), |cx, call| $handler(cx, call.cast::<table::$name>().read()))
        }
    };
}

macro_rules! export_unsupported {
    ($($symbol:ident $reason:literal)*) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $symbol() -> Status {
                catch_panic(|| Err(PROCESS.report_unsupported(stringify!($symbol), $reason)))
            }
        )*

        pub fn list_addresses() -> Vec<(&'static str, usize)> {
            vec![$((stringify!($symbol), $symbol as *const () as usize),)*]
        }
    };
}

macro_rules! export_areas {
    ($($area:ident $generator:ident,)*) => {
        $(mod $area {
            use super::*;
            outboard_calls::$area!($generator);
        })*

        fn collect_addresses() -> FxHashMap<&'static str, usize> {
            [$($area::list_addresses()),*].into_iter().flatten().collect()
        }
    };
}

export_areas! {
    context_calls export_calls,
    copy_calls export_calls,
    device_calls export_calls,
    graph_calls export_calls,
    kernel_calls export_calls,
    legacy32_calls export_calls,
    memory_calls export_calls,
    module_calls export_calls,
    unsupported_symbols export_unsupported,
    stream_calls export_calls,
    texture_calls export_calls,
}

static SYMBOLS: LazyLock<SymbolTable> = LazyLock::new(|| {
    let addresses = collect_addresses();
    SymbolTable::new(startup::get_supported_version(), |symbol| addresses[symbol])
});

unsafe fn get_proc_address_v1(pre_init: &PreInit, call: cuGetProcAddress) -> CudaResult {
    let cuGetProcAddress { symbol, address, version, flags } = call;
    get_proc_address(pre_init, cuGetProcAddress_v2 { symbol, address, version, flags, symbol_status: Out::NULL })?;
    if address.read()? == 0 { Err(Status::NOT_FOUND) } else { Ok(()) }
}

unsafe fn get_proc_address(_: &PreInit, call: cuGetProcAddress_v2) -> CudaResult {
    use sys::{CUdriverProcAddress_flags::*, CUdriverProcAddressQueryResult::CU_GET_PROC_ADDRESS_SUCCESS};
    let per_thread_flag = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM as u64;
    if call.version > startup::get_supported_version()
        || call.flags & !(per_thread_flag | CU_GET_PROC_ADDRESS_LEGACY_STREAM as u64) != 0
    {
        return Err(Status::INVALID_VALUE);
    }
    let base_name = call.symbol.read()?.to_str().unwrap_or_default();
    let found = SYMBOLS.find_address(base_name, call.version, call.flags & per_thread_flag != 0);
    call.symbol_status.write_if_non_null(found.err().unwrap_or(CU_GET_PROC_ADDRESS_SUCCESS) as Enum);
    call.address.write(found.unwrap_or(0))
}
