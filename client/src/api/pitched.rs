//! 2D and 3D copies, and copies to and from arrays.

use outboard_calls::{
    In, Stream,
    table::*,
    types::{Copy2D, Copy3D, CopyEndpoint2D, CopyEndpoint3D},
};
use outboard_link::Direction;

use crate::{
    call::{call_context::CallContext, capture_state, stream_actions},
    error::CudaResult,
    multi_worker::cross_worker::{self, CopyRoute},
    rpc::request::Request,
    transfer::{
        rows::{self, MEMORY_TYPE_ARRAY, MEMORY_TYPE_HOST, PreparedEndpoint, RowLayout},
        semaphore,
    },
};

/// Builds the driver's asynchronous call for a copy whose ends have been prepared for the worker.
type RequestBuilder<'b> = &'b dyn for<'a> Fn(&CallContext<'a>, &Copy3D, Stream) -> CudaResult<Request<'a>>;

unsafe fn run_copy(
    cx: &CallContext,
    copy: Copy3D,
    stream: Stream,
    is_synchronous: bool,
    build_request: RequestBuilder,
) -> CudaResult {
    let (stream, extent) = (cx.resolve_stream(stream)?, [copy.width, copy.height, copy.depth]);
    if !cx.workers.needs_routing || extent.contains(&0) {
        return run_local_copy(cx, copy, stream, is_synchronous, build_request);
    }
    match cross_worker::select_copy_route(cx, stream, [&copy.to, &copy.from].map(rows::get_endpoint_base))? {
        CopyRoute::Local | CopyRoute::LocalAsPageable => {
            run_local_copy(cx, copy, stream, is_synchronous, build_request)
        }
        CopyRoute::Foreign(context) => cross_worker::run_in_context(cx, stream, context, |cx, stream| {
            run_copy(cx, copy, stream, is_synchronous, build_request)
        }),
        CopyRoute::Relayed(_) if copy.to.kind == MEMORY_TYPE_ARRAY || copy.from.kind == MEMORY_TYPE_ARRAY => {
            Err(cx.report_unsupported("copying an array to another leased device", "copy linear memory instead"))
        }
        CopyRoute::Relayed(ends) => {
            let (to, from) = (RowLayout::new(&copy.to, extent)?, RowLayout::new(&copy.from, extent)?);
            let is_contiguous = to.span_len() == to.packed_len() && from.span_len() == to.packed_len();
            let (row_count, row_len) = if is_contiguous { (1, to.packed_len()) } else { (usize::MAX, copy.width) };
            cross_worker::relay_rows(
                cx,
                stream,
                ends,
                to.row_addresses().zip(from.row_addresses()).take(row_count),
                row_len,
            )
        }
    }
}

unsafe fn run_local_copy(
    cx: &CallContext,
    copy: Copy3D,
    stream: Stream,
    is_synchronous: bool,
    build_request: RequestBuilder,
) -> CudaResult {
    let (extent, is_capturing) = ([copy.width, copy.height, copy.depth], capture_state::is_capturing(cx, stream)?);
    let from = PreparedEndpoint::new(cx, copy.from, extent, is_capturing)?;
    let to = PreparedEndpoint::new(cx, copy.to, extent, is_capturing)?;
    let request =
        build_request(cx, &Copy3D { from: from.endpoint, to: to.endpoint, ..copy }, stream)?.without_pointer_scan();
    if from.staged_rows.is_none() && to.staged_rows.is_none() {
        return if is_synchronous && (from.is_host || to.is_host) {
            cx.wait(request.with_stream_sync())
        } else {
            cx.post_if(request, from.is_valid && to.is_valid && copy.depth == 1)
        };
    }
    let is_pageable = from.buffer.is_some() || to.buffer.is_some();
    if !is_capturing && (is_synchronous || is_pageable) {
        // Earlier work in the stream may still write to the source.
        if from.is_copy_only() || from.buffer.is_some() && is_synchronous && cx.worker.memory.may_wait_for_cpu() {
            cx.synchronize_stream(stream)?;
        }
        from.staged_rows.map_or(Ok(()), |rows| rows.upload())?;
        cx.wait(request.with_stream_sync())?;
        return to.staged_rows.map_or(Ok(()), |rows| rows.download());
    }
    if is_pageable {
        stream_actions::attach_to_capture(cx, stream, (from.buffer, to.buffer))?;
    }
    if let Some(rows) = from.staged_rows {
        semaphore::enqueue_transfer(cx, stream, Direction::ToWorker, move || rows.upload().map(|()| true))?;
    }
    cx.wait(request)?;
    to.staged_rows.map_or(Ok(()), |rows| {
        semaphore::enqueue_transfer(cx, stream, Direction::ToClient, move || rows.download().map(|()| false))
    })
}

fn to_3d_copy(Copy2D { from, to, width, height }: Copy2D) -> Copy3D {
    let [from, to] = [from, to].map(|CopyEndpoint2D { x, y, kind, host, device, array, pitch }| CopyEndpoint3D {
        x,
        y,
        kind,
        host,
        device,
        array,
        pitch,
        ..CopyEndpoint3D::default()
    });
    Copy3D { from, to, width, height, depth: 1 }
}

fn to_2d_copy(&Copy3D { from, to, width, height, .. }: &Copy3D) -> Copy2D {
    let [from, to] = [from, to].map(|CopyEndpoint3D { x, y, kind, host, device, array, pitch, .. }| CopyEndpoint2D {
        x,
        y,
        kind,
        host,
        device,
        array,
        pitch,
    });
    Copy2D { from, to, width, height }
}

unsafe fn run_2d_copy(cx: &CallContext, copy: In<Copy2D>, stream: Stream, is_synchronous: bool) -> CudaResult {
    run_copy(cx, to_3d_copy(copy.read()?), stream, is_synchronous, &|cx, copy, stream| {
        cx.build_request(cuMemcpy2DAsync_v2 { copy: (&to_2d_copy(copy)).into(), stream })
    })
}

pub unsafe fn copy_2d(cx: &CallContext, call: cuMemcpy2D_v2) -> CudaResult {
    run_2d_copy(cx, call.copy, Stream::DEFAULT, true)
}

pub unsafe fn copy_2d_async(cx: &CallContext, call: cuMemcpy2DAsync_v2) -> CudaResult {
    run_2d_copy(cx, call.copy, call.stream, false)
}

/// This call has no asynchronous version. It runs on the legacy stream, which is also ordered with per-thread streams.
pub unsafe fn copy_2d_unaligned(cx: &CallContext, call: cuMemcpy2DUnaligned_v2) -> CudaResult {
    run_copy(cx, to_3d_copy(call.copy.read()?), Stream::LEGACY, true, &|cx, copy, stream| {
        let mut request = cx.build_request(cuMemcpy2DUnaligned_v2 { copy: (&to_2d_copy(copy)).into() })?;
        cx.set_stream(&mut request, stream);
        Ok(request)
    })
}

unsafe fn run_3d_copy(cx: &CallContext, copy: In<Copy3D>, stream: Stream, is_synchronous: bool) -> CudaResult {
    run_copy(cx, copy.read()?, stream, is_synchronous, &|cx, copy, stream| {
        cx.build_request(cuMemcpy3DAsync_v2 { copy: copy.into(), stream })
    })
}

pub unsafe fn copy_3d(cx: &CallContext, call: cuMemcpy3D_v2) -> CudaResult {
    run_3d_copy(cx, call.copy, Stream::DEFAULT, true)
}

pub unsafe fn copy_3d_async(cx: &CallContext, call: cuMemcpy3DAsync_v2) -> CudaResult {
    run_3d_copy(cx, call.copy, call.stream, false)
}

unsafe fn run_3d_peer_copy(cx: &CallContext, copy: In<Copy3D>, stream: Stream, is_synchronous: bool) -> CudaResult {
    run_copy(cx, copy.read()?, stream, is_synchronous, &|cx, copy, stream| {
        cx.build_request(cuMemcpy3DPeerAsync { copy: copy.into(), stream })
    })
}

pub unsafe fn copy_3d_peer(cx: &CallContext, call: cuMemcpy3DPeer) -> CudaResult {
    run_3d_peer_copy(cx, call.copy, Stream::DEFAULT, true)
}

pub unsafe fn copy_3d_peer_async(cx: &CallContext, call: cuMemcpy3DPeerAsync) -> CudaResult {
    run_3d_peer_copy(cx, call.copy, call.stream, false)
}

/// Describes a copy between `len` bytes at `host` and an array.
fn describe_array_copy(host: usize, len: usize, direction: Direction) -> Copy3D {
    let host = CopyEndpoint3D { kind: MEMORY_TYPE_HOST, host, pitch: len, ..CopyEndpoint3D::default() };
    let array = CopyEndpoint3D { kind: MEMORY_TYPE_ARRAY, ..CopyEndpoint3D::default() };
    let (from, to) = if direction == Direction::ToWorker { (host, array) } else { (array, host) };
    Copy3D { from, to, width: len, height: 1, depth: 1 }
}

unsafe fn run_array_upload(cx: &CallContext, call: cuMemcpyHtoAAsync_v2, is_synchronous: bool) -> CudaResult {
    run_copy(
        cx,
        describe_array_copy(call.from, call.len, Direction::ToWorker),
        call.stream,
        is_synchronous,
        &|cx, copy, stream| cx.build_request(cuMemcpyHtoAAsync_v2 { from: copy.from.host, stream, ..call }),
    )
}

unsafe fn run_array_download(cx: &CallContext, call: cuMemcpyAtoHAsync_v2, is_synchronous: bool) -> CudaResult {
    run_copy(
        cx,
        describe_array_copy(call.to, call.len, Direction::ToClient),
        call.stream,
        is_synchronous,
        &|cx, copy, stream| cx.build_request(cuMemcpyAtoHAsync_v2 { to: copy.to.host, stream, ..call }),
    )
}

pub unsafe fn upload_array(cx: &CallContext, cuMemcpyHtoA_v2 { to, offset, from, len }: cuMemcpyHtoA_v2) -> CudaResult {
    run_array_upload(cx, cuMemcpyHtoAAsync_v2 { to, offset, from, len, stream: Stream::DEFAULT }, true)
}

pub unsafe fn upload_array_async(cx: &CallContext, call: cuMemcpyHtoAAsync_v2) -> CudaResult {
    run_array_upload(cx, call, false)
}

pub unsafe fn download_array(
    cx: &CallContext,
    cuMemcpyAtoH_v2 { to, from, offset, len }: cuMemcpyAtoH_v2,
) -> CudaResult {
    run_array_download(cx, cuMemcpyAtoHAsync_v2 { to, from, offset, len, stream: Stream::DEFAULT }, true)
}

pub unsafe fn download_array_async(cx: &CallContext, call: cuMemcpyAtoHAsync_v2) -> CudaResult {
    run_array_download(cx, call, false)
}
