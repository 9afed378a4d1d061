//! Reads graph node parameters that contain addresses in the worker, and replaces those with local copies.

use std::mem::offset_of;

use outboard_calls::{
    Function, Out, Raw,
    sys::{self, CUgraphNodeType::*},
    table::*,
    types::{Access, ConditionalNode, Enum, Handle, KernelNode, KernelNodeV1, Node},
};

use crate::{
    api::{memcpy_node, nested},
    call::{call_context::CallContext, kernel_info, remote},
    callbacks::registry::OriginalParams,
    error::CudaResult,
};

/// The array indices of a kernel node's `extra` list and of what it points to. Index 0 is the parameter pointer array,
/// and the parameters follow it.
const EXTRA_LIST_INDEX: usize = usize::MAX;
const EXTRA_SIZE_INDEX: usize = usize::MAX - 1;
const EXTRA_BUFFER_INDEX: usize = usize::MAX - 2;

/// Copies `len` bytes that the driver owns for `node` from `address` in the worker. The copy is valid until the next
/// call with the same `node` and `array_index`. A null address stays null.
pub unsafe fn copy_node_array(
    cx: &CallContext,
    node: Handle,
    array_index: usize,
    address: usize,
    len: usize,
) -> CudaResult<*mut u8> {
    if address == 0 {
        return Ok(std::ptr::null_mut());
    }
    let mut contents = vec![0u128; len.div_ceil(size_of::<u128>())];
    remote::read_bytes(cx, address, contents.as_mut_ptr().cast(), len)?;
    Ok(cx.worker.graphs.store_node_array(node, array_index, &contents))
}

unsafe fn copy_kernel_parameters(
    cx: &CallContext,
    node: Handle,
    launch: *mut KernelNodeV1,
    function: Function,
) -> CudaResult {
    let layout = kernel_info::get_kernel(cx, function)?.parameters.clone();
    let copy_array = |array_index, address: *mut u8, len| copy_node_array(cx, node, array_index, address as usize, len);
    let pointers = copy_array(0, (*launch).parameters.cast(), 8 * layout.len())?.cast::<*mut u8>();
    for (index, parameter) in layout.iter().enumerate().filter(|_| !pointers.is_null()) {
        *pointers.add(index) = copy_array(1 + index, *pointers.add(index), parameter.size)?;
    }
    (*launch).parameters = pointers;
    // The list holds the buffer's key and address, the size's key and address, and the terminator.
    let extra = copy_array(EXTRA_LIST_INDEX, (*launch).extra.cast(), 5 * 8)?.cast::<*mut u8>();
    if !extra.is_null() {
        *extra.add(3) = copy_array(EXTRA_SIZE_INDEX, *extra.add(3), 8)?;
        *extra.add(1) = copy_array(EXTRA_BUFFER_INDEX, *extra.add(1), Raw((*extra.add(3)).cast()).read()?)?;
    }
    (*launch).extra = extra;
    Ok(())
}

pub unsafe fn get_kernel_params_v1(cx: &CallContext, call: cuGraphKernelNodeGetParams) -> CudaResult {
    cx.call(call)?;
    copy_kernel_parameters(cx, call.node, call.parameters.0, call.parameters.read()?.function)
}

pub unsafe fn get_kernel_params(cx: &CallContext, call: cuGraphKernelNodeGetParams_v2) -> CudaResult {
    cx.call(call)?;
    let KernelNode { launch, kernel, .. } = call.parameters.read()?;
    copy_kernel_parameters(
        cx,
        call.node,
        call.parameters.0.cast(),
        if launch.function.0 == 0 { kernel } else { launch.function },
    )
}

pub unsafe fn get_host_params(cx: &CallContext, call: cuGraphHostNodeGetParams) -> CudaResult {
    cx.call(call)?;
    match cx.worker.callbacks.get_original_params(call.parameters.read()?.data) {
        OriginalParams::HostNode(node) => call.parameters.write(node),
        _ => Err(cx.report_unsupported(
            "reading a host node that Outboard added",
            "the node transfers a captured copy's data",
        )),
    }
}

pub unsafe fn get_mem_op_params(cx: &CallContext, call: cuGraphBatchMemOpNodeGetParams) -> CudaResult {
    cx.call(call)?;
    let node = &mut *call.parameters.0;
    let len = node.count as usize * size_of::<sys::CUstreamBatchMemOpParams>();
    node.operations = copy_node_array(cx, call.node, 0, node.operations as usize, len)?.cast();
    Ok(())
}

pub unsafe fn get_alloc_params(cx: &CallContext, call: cuGraphMemAllocNodeGetParams) -> CudaResult {
    cx.call(call)?;
    let node = &mut *call.parameters.0;
    node.access = copy_node_array(cx, call.node, 0, node.access as usize, node.count * size_of::<Access>())?.cast();
    let pool_location = (&raw mut node.pool).byte_add(offset_of!(sys::CUmemPoolProps, location));
    let access_locations = (0..node.count).map(|index| node.access.add(index).cast());
    access_locations.chain([pool_location.cast()]).try_for_each(|location| cx.convert_output_location(Out(location)))
}

/// If `parameters` describes a conditional node, replaces the worker's address of its body graphs with a copy's.
pub unsafe fn copy_conditional_bodies(cx: &CallContext, node: Handle, parameters: *mut Node) -> CudaResult {
    if (*parameters).kind == CU_GRAPH_NODE_TYPE_CONDITIONAL as Enum {
        let body = &mut *(&raw mut (*parameters).body).cast::<ConditionalNode>();
        body.graphs = copy_node_array(cx, node, 0, body.graphs, size_of::<Handle>() * body.count as usize)? as usize;
    }
    Ok(())
}

/// The structure of each node type starts like that of its own call, whose handler replaces the worker's addresses.
pub unsafe fn get_generic_params(cx: &CallContext, call: cuGraphNodeGetParams) -> CudaResult {
    let (node, parameters) = (call.node, call.parameters.0);
    cx.call(call)?;
    memcpy_node::get_node_type(cx, cuGraphNodeGetType { node, kind: Out(&raw mut (*parameters).kind) })?;
    let (body, has_type) = (&raw mut (*parameters).body, |node_type| (*parameters).kind == node_type as Enum);
    if has_type(CU_GRAPH_NODE_TYPE_KERNEL) {
        get_kernel_params(cx, cuGraphKernelNodeGetParams_v2 { node, parameters: Out(body.cast()) })
    } else if has_type(CU_GRAPH_NODE_TYPE_MEMCPY) {
        // The driver may have described the child graph that stages a pageable copy. These are the flags.
        (*body)[0] = 0;
        let parameters = Out(body.byte_add(nested::MEMCPY_PARAMS_OFFSET).cast());
        memcpy_node::get_params(cx, cuGraphMemcpyNodeGetParams { node, parameters })
    } else if has_type(CU_GRAPH_NODE_TYPE_HOST) {
        get_host_params(cx, cuGraphHostNodeGetParams { node, parameters: Out(body.cast()) })
    } else if has_type(CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) {
        get_mem_op_params(cx, cuGraphBatchMemOpNodeGetParams { node, parameters: Out(body.cast()) })
    } else if has_type(CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
        get_alloc_params(cx, cuGraphMemAllocNodeGetParams { node, parameters: Out(body.cast()) })
    } else {
        nested::validate_node_type(cx, (*parameters).kind)?;
        copy_conditional_bodies(cx, node, parameters)
    }
}
