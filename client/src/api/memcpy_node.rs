//! Memcpy nodes in graphs.
//!
//! The worker cannot access pageable memory, so a node that copies it becomes a child graph, the *staged subgraph*: a
//! host node that uploads the source, the copy, and a host node that downloads the destination. The application still
//! sees a memcpy node.

use outboard_calls::{
    Call, InOut, Nested, slot,
    sys::CUgraphNodeType::*,
    table::*,
    types::{Context, Copy3D, Enum, Handle, HostNode, Node},
};

use crate::{
    api::nested::{self, MEMCPY_PARAMS_OFFSET},
    call::{call_context::CallContext, stream_actions},
    callbacks::registry::OriginalParams,
    error::CudaResult,
    transfer::{location::MemoryKind, rows::PreparedEndpoint},
};

struct StagedSubgraph {
    graph: Handle,
    nodes: [Handle; 3],
    /// The parameters that the application gave.
    copy: Copy3D,
}

fn has_pageable_end(cx: &CallContext, copy: &Copy3D) -> bool {
    [copy.from, copy.to].iter().any(|endpoint| nested::classify_endpoint(cx, endpoint) == Ok(MemoryKind::Pageable))
}

/// Returns the copy and the context in the generic parameters `node`, if they describe a copy of pageable memory.
pub unsafe fn find_pageable_copy(
    cx: &CallContext,
    node: Nested<Node>,
) -> CudaResult<Option<(Nested<Copy3D>, Context)>> {
    let node = &node.pointer().slice(1)?[0];
    let copy = Nested::new(node.body.as_ptr().byte_add(MEMCPY_PARAMS_OFFSET).cast());
    let is_pageable = node.kind == CU_GRAPH_NODE_TYPE_MEMCPY as Enum && has_pageable_end(cx, &copy.pointer().read()?);
    Ok(is_pageable.then(|| (copy, node.body.as_ptr().cast::<Context>().add(1).read())))
}

/// The parameters of the three nodes of a staged subgraph.
struct StagedParams {
    upload: HostNode,
    copy: Copy3D,
    download: HostNode,
}

/// Stages `copy`, with buffers and callbacks that last as long as `graph` needs them.
unsafe fn create_staged_params(cx: &CallContext, graph: Handle, copy: Copy3D) -> CudaResult<StagedParams> {
    cx.worker.graphs.mark_staged_copy_node();
    let extent = [copy.width, copy.height, copy.depth];
    let (from, to) =
        (PreparedEndpoint::new(cx, copy.from, extent, true)?, PreparedEndpoint::new(cx, copy.to, extent, true)?);
    stream_actions::attach_to_graph(cx, graph, (from.buffer, to.buffer))?;
    let upload = move || from.staged_rows.iter().for_each(|rows| _ = rows.upload());
    let download = move || to.staged_rows.iter().for_each(|rows| _ = rows.download());
    Ok(StagedParams {
        upload: stream_actions::create_internal_host_node(cx, graph, OriginalParams::Memcpy(copy), upload)?,
        copy: Copy3D { from: from.endpoint, to: to.endpoint, ..copy },
        download: stream_actions::create_internal_host_node(cx, graph, OriginalParams::None, download)?,
    })
}

/// Makes `call` with `host_node` at `slot`. That already names the worker's trampoline, so it bypasses `nested`.
unsafe fn call_with_host_node(cx: &CallContext, call: impl Call, slot: usize, host_node: HostNode) -> CudaResult {
    let mut request = cx.build_request(call)?;
    request.frame.add_input(slot, &host_node, 1)?;
    cx.wait(request)
}

/// Adds the three nodes of a staged subgraph for `copy` to `graph`.
unsafe fn add_staged_nodes(cx: &CallContext, graph: Handle, copy: Copy3D, context: Context) -> CudaResult {
    let staged = create_staged_params(cx, graph, copy)?;
    let add_host_node = |dependencies: &[Handle], host_node| {
        let (mut node, after, count, parameters) = (0, dependencies.into(), dependencies.len(), Nested::NULL);
        let call = cuGraphAddHostNode { node: (&mut node).into(), graph, after, count, parameters };
        call_with_host_node(cx, call, slot!(cuGraphAddHostNode, parameters), host_node).map(|()| node)
    };
    let (upload_node, mut copy_node) = (add_host_node(&[], staged.upload)?, 0);
    let (node, after, parameters) = ((&mut copy_node).into(), (&upload_node).into(), Nested::new(&staged.copy));
    nested::call(cx, cuGraphAddMemcpyNode { node, graph, after, count: 1, parameters, context })?;
    add_host_node(&[copy_node], staged.download).map(drop)
}

/// Makes the call that `make_call` builds for a temporary staged subgraph, which the driver clones.
unsafe fn call_with_subgraph<C: Call>(
    cx: &CallContext,
    copy: Copy3D,
    context: Context,
    make_call: impl FnOnce(Handle) -> C,
) -> CudaResult {
    let graph = cx.query(|graph| cuGraphCreate { graph, flags: 0 })?;
    let result = add_staged_nodes(cx, graph, copy, context).and_then(|()| cx.call(make_call(graph)));
    result.and(cx.call(cuGraphDestroy { graph }))
}

/// Recognizes a staged subgraph by the callback of its first node, so that clones are recognized too.
unsafe fn find_staged_subgraph(cx: &CallContext, node: Handle) -> Option<StagedSubgraph> {
    let has_type = |node, expected| cx.query(|kind| cuGraphNodeGetType { node, kind }) == Ok(expected as Enum);
    if !cx.worker.graphs.has_staged_copy_nodes() || !has_type(node, CU_GRAPH_NODE_TYPE_GRAPH) {
        return None;
    }
    let graph = cx.query(|graph| cuGraphChildGraphNodeGetGraph { node, graph }).ok()?;
    let (mut nodes, mut host_node) = ([0; 3], HostNode { function: None, data: 0 });
    cx.call(cuGraphGetNodes { graph, nodes: InOut(nodes.as_mut_ptr()), count: (&mut 3).into() }).ok()?;
    if nodes[2] == 0 || !has_type(nodes[0], CU_GRAPH_NODE_TYPE_HOST) {
        return None;
    }
    cx.call(cuGraphHostNodeGetParams { node: nodes[0], parameters: (&mut host_node).into() }).ok()?;
    let OriginalParams::Memcpy(copy) = cx.worker.callbacks.get_original_params(host_node.data) else { return None };
    Some(StagedSubgraph { graph, nodes, copy })
}

pub unsafe fn add(cx: &CallContext, call: cuGraphAddMemcpyNode) -> CudaResult {
    let cuGraphAddMemcpyNode { node, graph, after, count, parameters, context } = call;
    let copy = parameters.pointer().read()?;
    if !has_pageable_end(cx, &copy) {
        return nested::call(cx, call);
    }
    call_with_subgraph(cx, copy, context, |child| cuGraphAddChildGraphNode { node, graph, after, count, child })
}

pub unsafe fn get_node_type(cx: &CallContext, call: cuGraphNodeGetType) -> CudaResult {
    find_staged_subgraph(cx, call.node)
        .map_or_else(|| cx.call(call), |_| call.kind.write(CU_GRAPH_NODE_TYPE_MEMCPY as Enum))
}

pub unsafe fn get_params(cx: &CallContext, call: cuGraphMemcpyNodeGetParams) -> CudaResult {
    if let Some(subgraph) = find_staged_subgraph(cx, call.node) {
        return call.parameters.write(subgraph.copy);
    }
    cx.call(call)?;
    let copy = &mut *call.parameters.0;
    for host in [&mut copy.from.host, &mut copy.to.host] {
        if let Some(region) = cx.worker.regions.find_registered_by_remote(*host) {
            *host = region.local + (*host - region.remote);
        }
    }
    Ok(())
}

pub unsafe fn set_params(cx: &CallContext, call: cuGraphMemcpyNodeSetParams) -> CudaResult {
    let Some(StagedSubgraph { graph, nodes, .. }) = find_staged_subgraph(cx, call.node) else {
        return nested::call(cx, call);
    };
    // The nodes change in place. With new ones, the driver would refuse to update an executable graph.
    let staged = create_staged_params(cx, graph, call.parameters.pointer().read()?)?;
    nested::call(cx, cuGraphMemcpyNodeSetParams { node: nodes[1], parameters: Nested::new(&staged.copy) })?;
    [(nodes[0], staged.upload), (nodes[2], staged.download)].into_iter().try_for_each(|(node, host_node)| {
        let call = cuGraphHostNodeSetParams { node, parameters: Nested::NULL };
        call_with_host_node(cx, call, slot!(cuGraphHostNodeSetParams, parameters), host_node)
    })
}

pub unsafe fn set_exec_params(cx: &CallContext, call: cuGraphExecMemcpyNodeSetParams) -> CudaResult {
    let cuGraphExecMemcpyNodeSetParams { exec, node, parameters, context } = call;
    if find_staged_subgraph(cx, node).is_none() {
        return nested::call(cx, call);
    }
    call_with_subgraph(cx, parameters.pointer().read()?, context, |child| cuGraphExecChildGraphNodeSetParams {
        exec,
        node,
        child,
    })
}

/// Makes `call`, which is a version of `cuGraphNodeSetParams` with `node` and `parameters`.
unsafe fn set_generic_params_with(
    cx: &CallContext,
    call: impl Call,
    node: Handle,
    parameters: Nested<Node>,
) -> CudaResult {
    match find_pageable_copy(cx, parameters)? {
        Some((parameters, _)) => set_params(cx, cuGraphMemcpyNodeSetParams { node, parameters }),
        None => nested::call(cx, call),
    }
}

pub unsafe fn set_generic_params(cx: &CallContext, call: cuGraphNodeSetParams) -> CudaResult {
    set_generic_params_with(cx, call, call.node, call.parameters)
}

pub unsafe fn set_generic_params_v2(cx: &CallContext, call: cuGraphNodeSetParams_v2) -> CudaResult {
    set_generic_params_with(cx, call, call.node, call.parameters)
}

pub unsafe fn set_generic_exec_params(cx: &CallContext, call: cuGraphExecNodeSetParams) -> CudaResult {
    let cuGraphExecNodeSetParams { exec, node, .. } = call;
    match find_pageable_copy(cx, call.parameters)? {
        Some((parameters, context)) => {
            set_exec_params(cx, cuGraphExecMemcpyNodeSetParams { exec, node, parameters, context })
        }
        None => nested::call(cx, call),
    }
}
