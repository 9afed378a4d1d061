//! Memsets, which are posted when their range is known to be valid.

use outboard_calls::{Call, Stream, table::*, types::Address};

use crate::{call::call_context::CallContext, error::CudaResult, transfer::location::MemoryKind};

/// `row_count` rows of `width` elements.
struct MemsetShape {
    element_size: usize,
    width: usize,
    pitch: usize,
    row_count: usize,
}

impl MemsetShape {
    fn single_row(element_size: usize, width: usize) -> Self {
        Self { element_size, width, pitch: width.saturating_mul(element_size), row_count: 1 }
    }
}

/// Sets the memory at `to` with the asynchronous call that `make_call` builds for the GPU's address of it.
#[inline]
unsafe fn run_memset<C: Call>(
    cx: &CallContext,
    is_synchronous: bool,
    to: Address,
    MemsetShape { element_size, width, pitch, row_count }: MemsetShape,
    make_call: impl FnOnce(Address) -> C,
) -> CudaResult {
    let row_len = width.saturating_mul(element_size);
    let len = pitch.saturating_mul(row_count.saturating_sub(1)).saturating_add(row_len);
    let (to, is_valid, is_host) = match MemoryKind::classify(cx, to, len, false)? {
        MemoryKind::Remote { address, is_valid, is_host } => (address, is_valid, is_host),
        MemoryKind::CopyOnly(_) | MemoryKind::Pageable => (to, false, false),
    };
    let request = cx.build_request(make_call(to))?.without_pointer_scan();
    // A memset of device memory is asynchronous, whichever call made it.
    if is_synchronous && is_host {
        return cx.wait(request.with_stream_sync());
    }
    let rows_fit = if row_count == 1 { row_len == pitch } else { row_len <= pitch && pitch <= i32::MAX as usize };
    cx.post_if(request, is_valid && rows_fit && (to | pitch).is_multiple_of(element_size))
}

macro_rules! define_handlers {
    ($($size:literal: $sync_1d:ident($sync_1d_call:ident) $async_1d:ident($async_1d_call:ident)
       $sync_2d:ident($sync_2d_call:ident) $async_2d:ident($async_2d_call:ident);)*) => {$(
        pub unsafe fn $sync_1d(cx: &CallContext, $sync_1d_call { to, value, count }: $sync_1d_call) -> CudaResult {
            let make_call = |to| $async_1d_call { to, value, count, stream: Stream::DEFAULT };
            run_memset(cx, true, to, MemsetShape::single_row($size, count), make_call)
        }

        pub unsafe fn $async_1d(cx: &CallContext, call: $async_1d_call) -> CudaResult {
            let shape = MemsetShape::single_row($size, call.count);
            run_memset(cx, false, call.to, shape, |to| $async_1d_call { to, ..call })
        }

        pub unsafe fn $sync_2d(cx: &CallContext, call: $sync_2d_call) -> CudaResult {
            let $sync_2d_call { to, pitch, value, count, rows } = call;
            let shape = MemsetShape { element_size: $size, width: count, pitch, row_count: rows };
            let make_call = |to| $async_2d_call { to, pitch, value, count, rows, stream: Stream::DEFAULT };
            run_memset(cx, true, to, shape, make_call)
        }

        pub unsafe fn $async_2d(cx: &CallContext, call: $async_2d_call) -> CudaResult {
            let shape = MemsetShape { element_size: $size, width: call.count, pitch: call.pitch, row_count: call.rows };
            run_memset(cx, false, call.to, shape, |to| $async_2d_call { to, ..call })
        }
    )*};
}

define_handlers! {
    1: set_u8(cuMemsetD8_v2) set_u8_async(cuMemsetD8Async)
       set_2d_u8(cuMemsetD2D8_v2) set_2d_u8_async(cuMemsetD2D8Async);
    2: set_u16(cuMemsetD16_v2) set_u16_async(cuMemsetD16Async)
       set_2d_u16(cuMemsetD2D16_v2) set_2d_u16_async(cuMemsetD2D16Async);
    4: set_u32(cuMemsetD32_v2) set_u32_async(cuMemsetD32Async)
       set_2d_u32(cuMemsetD2D32_v2) set_2d_u32_async(cuMemsetD2D32Async);
}
