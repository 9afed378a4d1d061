//! The id, size and known slots of each table.

use std::sync::LazyLock;

use outboard_calls::{Out, Status, table::cuGetExportTable};

use crate::{
    error::CudaResult,
    ffi::{
        cupti::{redirect, runtime_hooks},
        entry::{self, PreInit},
        export_tables::{
            compiler_cache,
            functions::{self, RUNTIME_TABLE, TOPOLOGY_TABLE},
            handshake, local_storage,
        },
        globals::PROCESS,
    },
};

const HANDSHAKE_TABLE: u128 = 0xd4082055_bde6704b_8d34ba12_3c66e1f2;
const TOOL_HOOKS_TABLE: u128 = 0xa094798c_2e742e74_93f20800_200c0a66;
const CURRENT_CONTEXT_TABLE: u128 = 0x42d85a81_23f6cb47_8298f6e7_8a3aecdc;
const LOCAL_STORAGE_TABLE: u128 = 0xc693336e_1121df11_a8c368f3_55d89593;
const CONTEXT_CHECK_TABLE: u128 = 0x263e8860_7cd26143_92f6bbd5_006dfa7e;
const OBJECT_ID_TABLE: u128 = 0x21318c60_97143248_8ca641ff_7324c8f2;
const MODULE_TOOLS_TABLE: u128 = 0x6e163fbe_b958444d_835ce182_aff1991e;
/// The first table that NVIDIA's CUPTI asks for is one of these, depending on its version.
const CUPTI_TABLES: [u128; 2] = [0x2c8e0ad8_0710ab4e_90dd5471_9fe5f74b, 0x7cb63f9b_9ca48e42_a484beb6_6e6aed7f];
const COMPILER_CACHE_TABLE: u128 = 0xda9151d3_3ae6cc41_a5c04f26_d533e328;

#[inline(never)]
extern "C" fn report_unknown_slot(table_id: u128, slot: usize) -> Status {
    let report = || {
        PROCESS.report_unsupported(&format!("slot {slot} of export table {table_id:032x}"), "its function is unknown")
    };
    entry::catch_panic(|| Err(report()))
}

/// Builds a table of `$size` bytes. Slot 0 holds that size, unless a function is listed for it.
macro_rules! build_table {
    ($id:ident, $size:literal: $($slot:literal => $function:path),*) => {{
        extern "C" fn unknown_slot<const SLOT: usize>() -> Status {
            report_unknown_slot($id, SLOT)
        }
        let mut slots = instantiate_100!(unknown_slot)[..$size / 8].to_vec();
        slots[0] = $size;
        $(slots[$slot] = $function as *const () as usize;)*
        ($id, slots)
    }};
}

/// Lists the addresses of `$function::<0>` to `$function::<99>`.
macro_rules! instantiate_100 {
    ($function:ident) => { instantiate_100!($function [0 1 2 3 4 5 6 7 8 9]) };
    ($function:ident [$($tens:literal)*]) => { [$(instantiate_100!($function $tens [0 1 2 3 4 5 6 7 8 9])),*].concat() };
    ($function:ident $tens:literal [$($ones:literal)*]) => {
        [$($function::<{ 10 * $tens + $ones }> as *const () as usize),*]
    };
}

static TABLES: LazyLock<Vec<(u128, Vec<usize>)>> = LazyLock::new(|| {
    vec![
        build_table!(RUNTIME_TABLE, 104:
            1 => functions::load_wrapped_module,
            2 => functions::get_primary_context,
            6 => functions::load_wrapped_module,
            7 => functions::return_success,
            8 => functions::load_fatbin,
            12 => functions::return_success
        ),
        build_table!(TOOL_HOOKS_TABLE, 56:
            1 => runtime_hooks::report_runtime_call,
            2 => runtime_hooks::get_call_flags,
            3 => functions::return_success,
            4 => functions::return_success,
            5 => functions::return_success,
            6 => runtime_hooks::get_tool_flags
        ),
        build_table!(CURRENT_CONTEXT_TABLE, 24: 2 => functions::get_current_context),
        build_table!(LOCAL_STORAGE_TABLE, 32:
            0 => local_storage::set_value,
            1 => local_storage::remove_value,
            2 => local_storage::get_value
        ),
        build_table!(CONTEXT_CHECK_TABLE, 120: 2 => functions::check_context, 3 => functions::return_success),
        build_table!(HANDSHAKE_TABLE, 24: 1 => answer_handshake),
        build_table!(OBJECT_ID_TABLE, 744:
            4 => functions::get_context_id,
            39 => functions::get_stream_id,
            51 => functions::get_internal_stream
        ),
        build_table!(MODULE_TOOLS_TABLE, 792: 7 => functions::visit_functions),
        build_table!(COMPILER_CACHE_TABLE, 56:
            1 => compiler_cache::create_key,
            2 => compiler_cache::free_key,
            3 => compiler_cache::load_entry,
            4 => compiler_cache::store_entry,
            6 => compiler_cache::free_entry
        ),
        build_table!(TOPOLOGY_TABLE, 136: 4 => functions::get_topology, 13 => functions::free_topology),
    ]
});

fn find_table_address(id: u128) -> Option<usize> {
    TABLES.iter().find(|(table_id, _)| *table_id == id).map(|(_, slots)| slots.as_ptr() as usize)
}

pub unsafe fn get_export_table(_: &PreInit, call: cuGetExportTable) -> CudaResult {
    let id = u128::from_be_bytes(call.id.read()?);
    let address = find_table_address(id);
    call.table.write(address.unwrap_or(0))?;
    address.map(drop).ok_or_else(|| {
        log::debug!("export table {id:032x} is unknown");
        if CUPTI_TABLES.contains(&id) {
            redirect::report_direct_call();
        }
        Status::NOT_FOUND
    })
}

unsafe extern "C" fn answer_handshake(version: u32, time: u64, digest: Out<[u8; 16]>) -> Status {
    entry::catch_panic(|| {
        let [runtime, handshake] = [RUNTIME_TABLE, HANDSHAKE_TABLE].map(|id| find_table_address(id).unwrap_or(0));
        digest.write(handshake::compute_digest(
            version,
            time,
            [runtime, handshake, answer_handshake as *const () as usize],
        )?)
    })
}
