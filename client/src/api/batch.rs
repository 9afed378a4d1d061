//! Batched copies and prefetches. The members run sequentially, which is one of the orders that a batch allows.

use outboard_calls::{
    In, Out, Status, Stream,
    sys::{self, CUarray_format::*},
    table::*,
    types::{BatchCopy3D, Copy3D, CopyEndpoint3D, Enum, Handle, Operand},
};

use crate::{
    api::{copy, managed, pitched},
    call::call_context::CallContext,
    error::CudaResult,
    transfer::rows::{MEMORY_TYPE_ARRAY, MEMORY_TYPE_UNIFIED},
};

const READ_DURING_CALL: Enum = sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL as Enum;

/// Checks the arguments that all batch calls share, and returns the resolved stream.
fn validate_batch(cx: &CallContext, count: usize, flags: u64, stream: Stream) -> CudaResult<Stream> {
    let stream = cx.resolve_stream(stream)?;
    if count == 0 || flags != 0 || stream == Stream::LEGACY { Err(Status::INVALID_VALUE) } else { Ok(stream) }
}

/// Synchronizes `stream` if any of `access_orders` requires the sources to be read before the call returns.
fn wait_for_sources(cx: &CallContext, stream: Stream, mut access_orders: impl Iterator<Item = Enum>) -> CudaResult {
    if access_orders.any(|order| order == READ_DURING_CALL) { cx.synchronize_stream(stream) } else { Ok(()) }
}

pub unsafe fn copy_1d(cx: &CallContext, call: cuMemcpyBatchAsync_v2) -> CudaResult {
    let (count, stream) = (call.count, validate_batch(cx, call.count.min(call.attribute_count), 0, call.stream)?);
    for ((&to, &from), &len) in call.to.slice(count)?.iter().zip(call.from.slice(count)?).zip(call.lens.slice(count)?) {
        copy::copy_unified_async(cx, cuMemcpyAsync { to, from, len, stream })?;
    }
    wait_for_sources(cx, stream, call.attributes.slice(call.attribute_count)?.iter().map(|attributes| attributes[0]))
}

pub unsafe fn copy_1d_v1(cx: &CallContext, call: cuMemcpyBatchAsync) -> CudaResult {
    let cuMemcpyBatchAsync { to, from, lens, count, attributes, starts, attribute_count, failed, stream } = call;
    copy_1d(cx, cuMemcpyBatchAsync_v2 { to, from, lens, count, attributes, starts, attribute_count, stream })
        .inspect_err(|_| failed.write_if_non_null(usize::MAX))
}

pub unsafe fn copy_single_1d(cx: &CallContext, call: cuMemcpyWithAttributesAsync) -> CudaResult {
    let cuMemcpyWithAttributesAsync { to, from, len, attributes, stream } = call;
    let [to, from, lens, starts] = [&to, &from, &len, &0].map(In::from);
    copy_1d(cx, cuMemcpyBatchAsync_v2 { to, from, lens, count: 1, attributes, starts, attribute_count: 1, stream })
}

fn is_array(operand: &Operand) -> bool {
    operand.kind == sys::CUmemcpy3DOperandType::CU_MEMCPY_OPERAND_TYPE_ARRAY as Enum
}

unsafe fn get_element_size(cx: &CallContext, array: Handle) -> CudaResult<usize> {
    // The descriptor ends with the format, the channel count, the flags and padding.
    let mut descriptor = [0u32; size_of::<sys::CUDA_ARRAY3D_DESCRIPTOR>() / 4];
    cx.call(cuArray3DGetDescriptor_v2 { shape: Out(descriptor.as_mut_ptr().cast()), array })?;
    let [.., format, channel_count, _, _] = descriptor;
    let channel_sizes: [(&[_], _); _] = [
        (&[CU_AD_FORMAT_UNSIGNED_INT8, CU_AD_FORMAT_SIGNED_INT8], 1),
        (&[CU_AD_FORMAT_UNORM_INT8X1, CU_AD_FORMAT_UNORM_INT8X2, CU_AD_FORMAT_UNORM_INT8X4], 1),
        (&[CU_AD_FORMAT_SNORM_INT8X1, CU_AD_FORMAT_SNORM_INT8X2, CU_AD_FORMAT_SNORM_INT8X4], 1),
        (&[CU_AD_FORMAT_UNSIGNED_INT16, CU_AD_FORMAT_SIGNED_INT16, CU_AD_FORMAT_HALF], 2),
        (&[CU_AD_FORMAT_UNORM_INT16X1, CU_AD_FORMAT_UNORM_INT16X2, CU_AD_FORMAT_UNORM_INT16X4], 2),
        (&[CU_AD_FORMAT_SNORM_INT16X1, CU_AD_FORMAT_SNORM_INT16X2, CU_AD_FORMAT_SNORM_INT16X4], 2),
        (&[CU_AD_FORMAT_UNSIGNED_INT32, CU_AD_FORMAT_SIGNED_INT32, CU_AD_FORMAT_FLOAT], 4),
    ];
    match channel_sizes.iter().find(|(formats, _)| formats.iter().any(|&known| known as Enum == format)) {
        Some((_, channel_size)) => Ok(channel_size * channel_count as usize),
        None => Err(cx.report_unsupported("a batched copy of a compressed or video array", "use cuMemcpy3D instead")),
    }
}

/// Converts a batch member, which is measured in elements, to a 3D copy, which is measured in bytes.
unsafe fn convert_to_bytes(
    cx: &CallContext,
    BatchCopy3D { from, to, extent: [width, height, depth], .. }: BatchCopy3D,
) -> CudaResult<Copy3D> {
    let element_size =
        [from, to].into_iter().find(is_array).map_or(Ok(1), |array| get_element_size(cx, array.address_or_array))?;
    let to_bytes = |element_count: usize| element_count.saturating_mul(element_size);
    let to_endpoint = |operand: Operand| match operand.layout {
        [x, y, z] if is_array(&operand) => CopyEndpoint3D {
            kind: MEMORY_TYPE_ARRAY,
            array: operand.address_or_array,
            x: to_bytes(x),
            y,
            z,
            ..CopyEndpoint3D::default()
        },
        [row_len, layer_height, _] => CopyEndpoint3D {
            kind: MEMORY_TYPE_UNIFIED,
            device: operand.address_or_array,
            pitch: to_bytes(if row_len == 0 { width } else { row_len }),
            height: if layer_height == 0 { height } else { layer_height },
            ..CopyEndpoint3D::default()
        },
    };
    Ok(Copy3D { from: to_endpoint(from), to: to_endpoint(to), width: to_bytes(width), height, depth })
}

pub unsafe fn copy_3d(cx: &CallContext, call: cuMemcpy3DBatchAsync_v2) -> CudaResult {
    let (stream, members) =
        (validate_batch(cx, call.count, call.flags, call.stream)?, call.operations.slice(call.count)?);
    for &member in members {
        pitched::copy_3d_async(cx, cuMemcpy3DAsync_v2 { copy: (&convert_to_bytes(cx, member)?).into(), stream })?;
    }
    wait_for_sources(cx, stream, members.iter().map(|member| member.order))
}

pub unsafe fn copy_3d_v1(cx: &CallContext, call: cuMemcpy3DBatchAsync) -> CudaResult {
    let cuMemcpy3DBatchAsync { count, operations, failed, flags, stream } = call;
    copy_3d(cx, cuMemcpy3DBatchAsync_v2 { count, operations, flags, stream })
        .inspect_err(|_| failed.write_if_non_null(usize::MAX))
}

pub unsafe fn copy_single_3d(cx: &CallContext, call: cuMemcpy3DWithAttributesAsync) -> CudaResult {
    let cuMemcpy3DWithAttributesAsync { operation, flags, stream } = call;
    copy_3d(cx, cuMemcpy3DBatchAsync_v2 { count: 1, operations: operation, flags, stream })
}

pub unsafe fn prefetch(cx: &CallContext, call: cuMemPrefetchBatchAsync) -> CudaResult {
    let (count, stream) = (call.count, validate_batch(cx, call.count, call.flags, call.stream)?);
    let (locations, starts) = (call.locations.slice(call.location_count)?, call.starts.slice(call.location_count)?);
    for (index, (&address, &size)) in call.addresses.slice(count)?.iter().zip(call.sizes.slice(count)?).enumerate() {
        let location = locations[starts.iter().rposition(|&start| start <= index).ok_or(Status::INVALID_VALUE)?];
        managed::prefetch(cx, cuMemPrefetchAsync_v2 { address, size, location, flags: 0, stream })?;
    }
    Ok(())
}

pub unsafe fn discard_and_prefetch(cx: &CallContext, call: cuMemDiscardAndPrefetchBatchAsync) -> CudaResult {
    let cuMemDiscardAndPrefetchBatchAsync { addresses, sizes, count, locations, starts, location_count, flags, stream } =
        call;
    prefetch(cx, cuMemPrefetchBatchAsync { addresses, sizes, count, locations, starts, location_count, flags, stream })
}

pub unsafe fn discard(cx: &CallContext, call: cuMemDiscardBatchAsync) -> CudaResult {
    validate_batch(cx, call.count, call.flags, call.stream)?;
    let mut ranges = call.addresses.slice(call.count)?.iter().zip(call.sizes.slice(call.count)?);
    ranges.try_for_each(|(&address, &size)| managed::discard(cx, address, size))
}
