//! Copies of contiguous bytes: classifies each end, and selects how the bytes are transferred.

use outboard_calls::{Stream, table::*};
use outboard_link::Direction;

use crate::{
    call::{call_context::CallContext, capture_state, stream_actions},
    error::CudaResult,
    multi_worker::cross_worker::{self, CopyRoute},
    state::contexts::ContextState,
    transfer::{
        host_copy::HostCopy,
        linear::{Memcpy1D, MemcpyKind},
        location::MemoryKind,
    },
};

#[inline]
unsafe fn run_copy(cx: &CallContext, mut copy: Memcpy1D) -> CudaResult {
    copy.stream = cx.resolve_stream(copy.stream)?;
    if cx.require_context().is_err() || copy.len == 0 {
        return cx.wait(Memcpy1D { len: 0, ..copy }.build_async_request(cx)?);
    }
    if cx.workers.needs_routing {
        match cross_worker::select_copy_route(cx, copy.stream, [copy.to, copy.from])? {
            CopyRoute::Local => {}
            CopyRoute::LocalAsPageable => copy.kind = MemcpyKind::Unified,
            CopyRoute::Foreign(context) => return run_in_context(cx, context, copy),
            CopyRoute::Relayed(ends) => {
                return cross_worker::relay_rows(cx, copy.stream, ends, [(copy.to, copy.from)].into_iter(), copy.len);
            }
        }
    }
    let may_be_host = [MemcpyKind::DeviceToHost, MemcpyKind::HostToDevice]
        .map(|kind| copy.kind == kind || copy.kind == MemcpyKind::Unified);
    let ends = MemoryKind::classify_all(cx, [copy.to, copy.from], copy.len, may_be_host)?;
    for (end, copy_address) in ends.into_iter().zip([&mut copy.to, &mut copy.from]) {
        if let MemoryKind::Remote { address, .. } = end {
            *copy_address = address;
        }
    }
    let (direction, host_end, is_validated) = match ends {
        [
            MemoryKind::Remote { is_valid: to_valid, is_host: to_host, .. },
            MemoryKind::Remote { is_valid: from_valid, is_host: from_host, .. },
        ] => {
            // A copy within device memory is asynchronous, whichever call made it.
            return if copy.is_synchronous && (to_host || from_host) {
                cx.wait(copy.build_sync_request(cx)?)
            } else {
                cx.post_if(copy.build_async_request(cx)?, to_valid && from_valid)
            };
        }
        [MemoryKind::Remote { is_valid, .. }, host_end] => (Direction::ToWorker, host_end, is_valid),
        [host_end, MemoryKind::Remote { is_valid, .. }] => (Direction::ToClient, host_end, is_valid),
        _ => return run_host_to_host(cx, copy),
    };
    let transfer = HostCopy { cx, copy, direction, is_validated };
    match host_end {
        MemoryKind::CopyOnly(remote) => transfer.run_copy_only(remote),
        _ => transfer.run_pageable(),
    }
}

#[cold]
unsafe fn run_in_context(cx: &CallContext, context: &'static ContextState, copy: Memcpy1D) -> CudaResult {
    cross_worker::run_in_context(cx, copy.stream, context, |cx, stream| run_copy(cx, Memcpy1D { stream, ..copy }))
}

/// Copies within this process, in stream order.
unsafe fn run_host_to_host(cx: &CallContext, copy: Memcpy1D) -> CudaResult {
    let copy_bytes = move || (copy.to as *mut u8).copy_from(copy.from as _, copy.len);
    if capture_state::is_capturing(cx, copy.stream)? {
        return stream_actions::enqueue_action(cx, copy.stream, true, copy_bytes);
    }
    cx.synchronize_stream(copy.stream).map(|()| copy_bytes())
}

macro_rules! define_handlers {
    ($($kind:ident: $sync_handler:ident($sync_call:ident), $async_handler:ident($async_call:ident);)*) => {$(
        pub unsafe fn $sync_handler(cx: &CallContext, $sync_call { to, from, len }: $sync_call) -> CudaResult {
            let stream = Stream::DEFAULT;
            run_copy(cx, Memcpy1D { kind: MemcpyKind::$kind, to, from, len, stream, is_synchronous: true })
        }

        pub unsafe fn $async_handler(cx: &CallContext, call: $async_call) -> CudaResult {
            let $async_call { to, from, len, stream } = call;
            run_copy(cx, Memcpy1D { kind: MemcpyKind::$kind, to, from, len, stream, is_synchronous: false })
        }
    )*};
}

define_handlers! {
    Unified: copy_unified(cuMemcpy), copy_unified_async(cuMemcpyAsync);
    HostToDevice: upload(cuMemcpyHtoD_v2), upload_async(cuMemcpyHtoDAsync_v2);
    DeviceToHost: download(cuMemcpyDtoH_v2), download_async(cuMemcpyDtoHAsync_v2);
    DeviceToDevice: copy_on_device(cuMemcpyDtoD_v2), copy_on_device_async(cuMemcpyDtoDAsync_v2);
}

pub unsafe fn copy_peer(
    cx: &CallContext,
    cuMemcpyPeer { to, to_context, from, from_context, len }: cuMemcpyPeer,
) -> CudaResult {
    copy_peer_async(cx, cuMemcpyPeerAsync { to, to_context, from, from_context, len, stream: Stream::DEFAULT })
}

pub unsafe fn copy_peer_async(cx: &CallContext, call: cuMemcpyPeerAsync) -> CudaResult {
    let cuMemcpyPeerAsync { to, from, len, stream, .. } = call;
    if [call.to_context, call.from_context].into_iter().any(|context| cx.find_foreign_owner(context).is_some()) {
        return copy_unified_async(cx, cuMemcpyAsync { to, from, len, stream });
    }
    cx.call(call)
}
