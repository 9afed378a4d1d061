//! Encodes `Nested` arguments: structures that contain further pointers, callbacks or host addresses.

use std::mem::offset_of;

use outboard_calls::{
    Call, DeferredStruct, Frame, Status, StructKind,
    sys::{self, CUgraphNodeType::*},
    types::{
        Address, AllocNode, ConditionalNode, ContextParams, Copy3D, CopyEndpoint3D, Enum, HostNode, InstantiateParams,
        KernelNode, KernelNodeV1, LaunchConfig, MemOpNode, Node,
    },
};

use crate::{
    api::launch_arguments::{self, ParameterSource},
    call::{call_context::CallContext, dispatch, kernel_info, localize, stream_actions},
    callbacks::registry::CallbackLifetime,
    error::CudaResult,
    multi_worker::libraries,
    rpc::request::Request,
    transfer::{
        location::MemoryKind,
        rows::{self, MEMORY_TYPE_HOST, MEMORY_TYPE_UNIFIED},
    },
};

/// The offset of the copy parameters in `CUDA_MEMCPY_NODE_PARAMS`.
pub const MEMCPY_PARAMS_OFFSET: usize = 16;

/// The handler of every call for which the table names none.
#[inline]
pub unsafe fn forward<C: Call>(cx: &CallContext, call: C) -> CudaResult {
    dispatch::send_by_class(cx, C::INFO.class, build_request(cx, call)?)
}

/// Like [`CallContext::call`], for a call that may have a `Nested` argument.
pub unsafe fn call(cx: &CallContext, call: impl Call) -> CudaResult {
    cx.wait(build_request(cx, call)?)
}

/// Like [`CallContext::build_request`], for a call that may have a `Nested` argument.
#[inline]
pub unsafe fn build_request<'a>(cx: &CallContext<'a>, call: impl Call) -> CudaResult<Request<'a>> {
    let mut request = cx.build_request(call)?;
    pack_deferred_structs(cx, &mut request.frame)?;
    Ok(request)
}

#[inline(never)]
unsafe fn pack_deferred_structs(cx: &CallContext, frame: &mut Frame) -> CudaResult {
    while let Some(DeferredStruct { shape: kind, slot, pointer }) = frame.pop_deferred() {
        let size = match kind {
            StructKind::LaunchConfig => {
                let config = pointer.cast::<LaunchConfig>().read();
                launch_arguments::pack_config(frame, slot, &config, cx.resolve_stream(config.stream)?)?;
                continue;
            }
            StructKind::AllocNode => size_of::<AllocNode>(),
            StructKind::ContextParams => size_of::<ContextParams>(),
            StructKind::CopyNode => size_of::<Copy3D>(),
            StructKind::HostNode => size_of::<HostNode>(),
            StructKind::InstantiateParams => size_of::<InstantiateParams>(),
            StructKind::KernelNode => size_of::<KernelNode>(),
            StructKind::KernelNodeV1 => size_of::<KernelNodeV1>(),
            StructKind::MemOpNode => size_of::<MemOpNode>(),
            StructKind::Node => size_of::<Node>(),
        };
        let offset = frame.add_input(slot, pointer, size)?.ok_or(Status::INVALID_VALUE)?;
        translate_struct(cx, frame, kind, pointer, offset)?;
    }
    Ok(())
}

/// Rewrites for the worker the copy, at `offset` in `frame`, of the application's structure at `pointer`.
unsafe fn translate_struct(
    cx: &CallContext,
    frame: &mut Frame,
    kind: StructKind,
    pointer: *mut u8,
    offset: usize,
) -> CudaResult {
    let worker = cx.worker;
    match kind {
        StructKind::KernelNode | StructKind::KernelNodeV1 => {
            let node = pointer.cast::<KernelNodeV1>().read();
            let uses_kernel_field = node.function.0 == 0 && kind == StructKind::KernelNode;
            let handle_offset = offset
                + if uses_kernel_field { offset_of!(KernelNode, kernel) } else { offset_of!(KernelNodeV1, function) };
            let mut function = frame.get(handle_offset);
            if cx.workers.needs_routing {
                function = libraries::get_local_kernel(cx, function)?;
                frame.set(handle_offset, function);
            }
            let source = ParameterSource {
                pointers: node.parameters,
                pointers_slot: offset + offset_of!(KernelNodeV1, parameters),
                extra: node.extra,
                extra_slot: offset + offset_of!(KernelNodeV1, extra),
            };
            launch_arguments::pack_parameters(frame, &*kernel_info::get_kernel(cx, function)?, source)?;
        }
        StructKind::HostNode => {
            let node = pointer.cast::<HostNode>().read();
            let create_callback = || stream_actions::wrap_host_function(cx, node, CallbackLifetime::Persistent, true);
            let data = worker.callbacks.register_host_node(node, create_callback)?;
            frame.set(offset, HostNode { function: worker.trampolines.host_function, data });
        }
        StructKind::CopyNode => {
            let copy = pointer.cast::<Copy3D>().read();
            frame.set(
                offset,
                Copy3D { from: translate_endpoint(cx, copy.from)?, to: translate_endpoint(cx, copy.to)?, ..copy },
            );
        }
        StructKind::MemOpNode => {
            // The node may wait for a value that the CPU writes, at any launch.
            std::mem::forget(worker.coherence.add_host_dependency());
            let node = pointer.cast::<MemOpNode>().read();
            frame.add_input(offset + offset_of!(MemOpNode, operations), node.operations, node.count as usize)?;
        }
        StructKind::AllocNode => {
            worker.graphs.mark_event_or_alloc_node();
            let (node, output, devices) =
                (pointer.cast::<AllocNode>().read(), offset_of!(AllocNode, address), &cx.workers.devices);
            if let Some(access_list) =
                frame.add_input(offset + offset_of!(AllocNode, access), node.access, node.count)?
            {
                localize::localize_locations(devices, worker.index, frame, access_list, node.count);
            }
            localize::localize_locations(
                devices,
                worker.index,
                frame,
                offset + offset_of!(sys::CUmemPoolProps, location),
                1,
            );
            frame.add_destination(pointer.add(output), offset + output, size_of::<Address>(), false);
        }
        StructKind::InstantiateParams => {
            let (stream, outputs) =
                (pointer.cast::<InstantiateParams>().read().stream, offset_of!(InstantiateParams, node));
            frame.set(offset + offset_of!(InstantiateParams, stream), cx.resolve_stream(stream)?);
            frame.add_destination(
                pointer.add(outputs),
                offset + outputs,
                size_of::<InstantiateParams>() - outputs,
                true,
            );
        }
        StructKind::ContextParams => {
            let parameters = pointer.cast::<ContextParams>().read();
            if parameters.graphics != 0 {
                return Err(cx.report_unsupported("a context within a graphics API", "the GPU is in another machine"));
            }
            frame.add_input(offset, parameters.affinities, parameters.count.try_into().unwrap_or(0))?;
        }
        StructKind::Node => translate_generic_node(cx, frame, pointer, offset)?,
        StructKind::LaunchConfig => {}
    }
    Ok(())
}

unsafe fn translate_generic_node(cx: &CallContext, frame: &mut Frame, pointer: *mut u8, offset: usize) -> CudaResult {
    let has_type = |node_type| pointer.cast::<Enum>().read() == node_type as Enum;
    let body = offset_of!(Node, body);
    let inner_structs = [
        (CU_GRAPH_NODE_TYPE_KERNEL, StructKind::KernelNode, body),
        (CU_GRAPH_NODE_TYPE_MEMCPY, StructKind::CopyNode, body + MEMCPY_PARAMS_OFFSET),
        (CU_GRAPH_NODE_TYPE_HOST, StructKind::HostNode, body),
        (CU_GRAPH_NODE_TYPE_MEM_ALLOC, StructKind::AllocNode, body),
        (CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, StructKind::MemOpNode, body),
    ];
    if let Some(&(_, kind, inner_offset)) = inner_structs.iter().find(|(node_type, ..)| has_type(*node_type)) {
        return translate_struct(cx, frame, kind, pointer.add(inner_offset), offset + inner_offset);
    }
    validate_node_type(cx, pointer.cast::<Enum>().read())?;
    if has_type(CU_GRAPH_NODE_TYPE_CONDITIONAL) {
        let output = body + offset_of!(ConditionalNode, graphs);
        frame.add_destination(pointer.add(output), offset + output, size_of::<usize>(), false);
    }
    if has_type(CU_GRAPH_NODE_TYPE_EVENT_RECORD) || has_type(CU_GRAPH_NODE_TYPE_WAIT_EVENT) {
        cx.worker.graphs.mark_event_or_alloc_node();
    }
    Ok(())
}

/// Fails for the node types whose parameters hold pointers that the client does not translate.
pub fn validate_node_type(cx: &CallContext, node_type: Enum) -> CudaResult {
    const SEMAPHORE_TYPES: [Enum; 2] =
        [CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL as Enum, CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT as Enum];
    // Batches of copies, external engines and batches of fabric copies.
    const UNTRANSLATED_TYPES: [Enum; 3] = [14, 17, 18];
    if SEMAPHORE_TYPES.contains(&node_type) {
        Err(cx.report_unsupported("a graph node for an external semaphore", "the GPU is in another machine"))
    } else if UNTRANSLATED_TYPES.contains(&node_type) {
        Err(cx.report_unsupported(&format!("a graph node of type {node_type}"), "add a memcpy node for each copy"))
    } else {
        Ok(())
    }
}

/// Classifies one end of a memcpy node. Device memory and arrays are `Remote`.
pub fn classify_endpoint(cx: &CallContext, endpoint: &CopyEndpoint3D) -> CudaResult<MemoryKind> {
    let may_be_host = [MEMORY_TYPE_HOST, MEMORY_TYPE_UNIFIED].contains(&endpoint.kind);
    MemoryKind::classify_for_graph(cx, if may_be_host { rows::get_endpoint_base(endpoint) } else { 0 }, 0)
}

fn translate_endpoint(cx: &CallContext, endpoint: CopyEndpoint3D) -> CudaResult<CopyEndpoint3D> {
    match classify_endpoint(cx, &endpoint)? {
        MemoryKind::Remote { is_host: true, address, .. } => Ok(rows::rebase_endpoint(endpoint, address)),
        MemoryKind::Remote { .. } | MemoryKind::CopyOnly(_) => Ok(endpoint),
        MemoryKind::Pageable => {
            Err(cx
                .report_unsupported("changing a memcpy node from pinned to pageable memory", "add a new node instead"))
        }
    }
}
