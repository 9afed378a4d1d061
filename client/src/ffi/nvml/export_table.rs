//! The undocumented table without which `nvidia-smi` does not start. `nvidia-smi` skips null slots.
//!
//! The slots that are filled in are queries. Process lists are answered here, and the rest by the server's table.

use std::sync::LazyLock;

use outboard_calls::{
    Frame, InOut, Raw,
    nvml_list::write_nvml_list,
    slot,
    table::{nvmlInternalGetExportTable, outboardExportCall},
    types::Handle,
};

use crate::{
    error::CudaResult,
    ffi::nvml::{
        errors::{self, NvmlError, NvmlResult},
        forwarding,
        processes::{self, NamedProcess},
        sessions,
    },
};

const TABLE_ID: [u8; 16] = 0xc4fe3e6c_c98f6c4e_a327ee69_6e12f7c4_u128.to_be_bytes();

const SECOND_ARGUMENT: usize = slot!(outboardExportCall, second);
const THIRD_ARGUMENT: usize = slot!(outboardExportCall, third);

macro_rules! build_table {
    ($($function:ident: $($slot:literal)*;)*) => {{
        let mut slots = [0; 256];
        slots[0] = size_of_val(&slots);
        $($(slots[$slot] = $function::<$slot> as *const () as usize;)*)*
        slots
    }};
}

static TABLE: LazyLock<[usize; 256]> = LazyLock::new(|| {
    build_table! {
        query_integer: 31 47 72 108 230 232 249;
        query_integer_pair: 29 46;
        query_string: 81 149 231 237;
        list_processes: 213 214 215;
    }
});

pub unsafe fn get_export_table(call: nvmlInternalGetExportTable) -> NvmlResult {
    if call.id.read() != Ok(TABLE_ID) {
        return Err(NvmlError::INVALID_ARGUMENT);
    }
    call.table.write(TABLE.as_ptr() as usize).map_err(|_| NvmlError::INVALID_ARGUMENT)
}

/// Calls `slot` of the server's table with a device handle or an index. `pack_outputs` fills in the other arguments.
unsafe fn forward_slot(slot: usize, device_or_index: usize, pack_outputs: impl Fn(&mut Frame) -> CudaResult) -> u32 {
    let (worker_index, first_argument) = sessions::untag_handle(device_or_index);
    let call =
        outboardExportCall { table: (&TABLE_ID).into(), slot, first: Raw::NULL, second: Raw::NULL, third: Raw::NULL };
    errors::serve_nvml_call(&|| {
        forwarding::forward_with(Some(worker_index), call, |frame| {
            frame.set(slot!(outboardExportCall, first), first_argument);
            pack_outputs(frame)
        })
    })
}

unsafe extern "C" fn query_integer<const SLOT: usize>(device: Handle, value: *mut u32) -> u32 {
    query_integer_pair::<SLOT>(device, value, std::ptr::null_mut())
}

unsafe extern "C" fn query_integer_pair<const SLOT: usize>(device: Handle, first: *mut u32, second: *mut u32) -> u32 {
    forward_slot(SLOT, device, |frame| {
        frame.add_output(SECOND_ARGUMENT, first, 1).and(frame.add_output(THIRD_ARGUMENT, second, 1)).map(drop)
    })
}

unsafe extern "C" fn query_string<const SLOT: usize>(device_or_index: usize, buffer: *mut u8, len: u32) -> u32 {
    forward_slot(SLOT, device_or_index, |frame| {
        frame.set(THIRD_ARGUMENT, len);
        frame.add_in_out(SECOND_ARGUMENT, buffer, len as usize).map(drop)
    })
}

/// The slots after that of compute processes list graphics and MPS processes, which a worker never is.
unsafe extern "C" fn list_processes<const SLOT: usize>(
    device: Handle,
    count: InOut<u32>,
    list: InOut<NamedProcess>,
) -> u32 {
    const COMPUTE_SLOT: usize = 213;
    errors::serve_nvml_call(&|| match SLOT {
        COMPUTE_SLOT => processes::list_named_processes(device, count, list),
        _ => Ok(write_nvml_list(count, list, &[])?),
    })
}
