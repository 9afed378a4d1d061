//! Building, updating and launching graphs.

use std::hash::{BuildHasher, Hash};

use outboard_calls::{
    Call, In,
    sys::CUgraphNodeType::*,
    table::*,
    types::{AllocNode, Enum, Handle, KernelNode, Node},
};
use rustc_hash::FxBuildHasher;

use crate::{
    api::{memcpy_node, nested, node_params},
    call::call_context::CallContext,
    error::CudaResult,
};

pub unsafe fn launch(cx: &CallContext, call: cuGraphLaunch) -> CudaResult {
    let graphs = &cx.worker.graphs;
    if graphs.has_event_or_alloc_nodes() {
        return cx.call(call);
    }
    let is_validated = graphs.is_launch_validated(call.exec);
    let mut request = cx.build_request(call)?;
    // Launches of one graph stay in order across streams, as records of one event do.
    request.frame.header.event = call.exec;
    cx.post_if(request, is_validated)?;
    if !is_validated {
        graphs.mark_launch_validated(call.exec);
    }
    Ok(())
}

pub unsafe fn destroy_exec(cx: &CallContext, call: cuGraphExecDestroy) -> CudaResult {
    cx.worker.graphs.remove_exec(call.exec);
    cx.call(call)
}

/// Makes `call`, which updates `exec`. It is posted if the driver has accepted an update with an equal `validity_key`.
unsafe fn update_exec(cx: &CallContext, call: impl Call, exec: Handle, validity_key: impl Hash) -> CudaResult {
    let digest = FxBuildHasher.hash_one((exec, cx.worker.kernels.epoch(), validity_key));
    let is_validated = cx.worker.graphs.is_update_validated(digest);
    let mut request = nested::build_request(cx, call)?;
    request.frame.header.event = exec;
    cx.post_if(request, is_validated)?;
    if !is_validated {
        cx.worker.graphs.mark_update_validated(digest);
    }
    Ok(())
}

pub unsafe fn update_kernel_node(cx: &CallContext, call: cuGraphExecKernelNodeSetParams_v2) -> CudaResult {
    let KernelNode { launch, kernel, context } = call.parameters.pointer().read()?;
    if launch.parameters.is_null() || !launch.extra.is_null() {
        return nested::call(cx, call);
    }
    update_exec(
        cx,
        call,
        call.exec,
        (call.node, launch.function, kernel, context, launch.grid, launch.block, launch.shared),
    )
}

pub unsafe fn update_child_node(cx: &CallContext, call: cuGraphExecChildGraphNodeSetParams) -> CudaResult {
    update_exec(cx, call, call.exec, (call.node, call.child))
}

/// Handles a call that adds an event node to a graph, or changes one.
pub unsafe fn add_event_dependency(cx: &CallContext, call: impl Call) -> CudaResult {
    cx.worker.graphs.mark_event_or_alloc_node();
    cx.call(call)
}

pub unsafe fn add_alloc_node(cx: &CallContext, call: cuGraphAddMemAllocNode) -> CudaResult {
    nested::call(cx, call)?;
    reserve_node_addresses(cx, call.parameters.0.cast())
}

unsafe fn reserve_node_addresses(cx: &CallContext, node: *const AllocNode) -> CudaResult {
    cx.worker.reserve_device_addresses((*node).address, (*node).size)
}

pub unsafe fn add_node_v1(
    cx: &CallContext,
    cuGraphAddNode { node, graph, after, count, parameters }: cuGraphAddNode,
) -> CudaResult {
    add_node(cx, cuGraphAddNode_v2 { node, graph, after, edges: In::NULL, count, parameters })
}

pub unsafe fn add_node(cx: &CallContext, call: cuGraphAddNode_v2) -> CudaResult {
    add_node_with(cx, call, call)
}

pub unsafe fn add_node_v3(cx: &CallContext, call: cuGraphAddNode_v3) -> CudaResult {
    let cuGraphAddNode_v3 { node, graph, after, edges, count, parameters } = call;
    add_node_with(cx, call, cuGraphAddNode_v2 { node, graph, after, edges, count, parameters })
}

/// Makes `call`, which is a version of `cuGraphAddNode` with `arguments`.
unsafe fn add_node_with(cx: &CallContext, call: impl Call, arguments: cuGraphAddNode_v2) -> CudaResult {
    let cuGraphAddNode_v2 { node, graph, after, count, parameters, .. } = arguments;
    if let Some((parameters, context)) = memcpy_node::find_pageable_copy(cx, parameters)? {
        return memcpy_node::add(cx, cuGraphAddMemcpyNode { node, graph, after, count, parameters, context });
    }
    nested::call(cx, call)?;
    let parameters = parameters.0.cast::<Node>();
    if (*parameters).kind == CU_GRAPH_NODE_TYPE_MEM_ALLOC as Enum {
        reserve_node_addresses(cx, (&raw const (*parameters).body).cast())?;
    }
    node_params::copy_conditional_bodies(cx, node.read()?, parameters)
}
