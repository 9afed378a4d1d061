//! Adds graph nodes, and gets and sets their parameters, in graphs and in executable graphs.
//!
//! Allocation, batch memory operation, conditional and semaphore nodes are not supported.

use std::collections::HashSet;

use super::copy::build_copy_operation;
use super::graph::{EdgeData, check_edge_data};
use super::launch::build_kernel_operation;
use super::memset::build_memset_operation;
use super::stream_operations::build_host_operation;
use crate::abi::{Address, Handle, In, Out};
use crate::error::*;
use crate::state::*;

/// The offset of the union in `CUgraphNodeParams`.
const NODE_BODY_OFFSET: usize = 16;
/// The offset of the `CUDA_MEMCPY3D` in `CUDA_MEMCPY_NODE_PARAMS`.
const COPY_OFFSET: usize = 16;

fn build_kernel_node(driver: &mut Driver, parameters: In<KernelParameters>) -> Result<Operation> {
    let KernelParameters { v1, kernel, context } = parameters.read()?;
    let function = if v1.function == 0 { kernel } else { v1.function };
    let context = match driver.get_function(function) {
        Ok(function) => driver.modules[&function.module].context,
        Err(_) => driver.resolve_context(context)?,
    };
    build_kernel_operation(driver, context, KernelParametersV1 { function, ..v1 }, &[])
}

fn build_kernel_node_v1(driver: &mut Driver, parameters: In<KernelParametersV1>) -> Result<Operation> {
    let context = driver.get_current_context()?;
    build_kernel_operation(driver, context, parameters.read()?, &[])
}

fn build_memset_node(driver: &mut Driver, parameters: In<MemsetParameters>) -> Result<Operation> {
    build_memset_operation(driver, parameters.read()?)
}

fn build_host_node(_: &mut Driver, parameters: In<HostParameters>) -> Result<Operation> {
    build_host_operation(parameters.read()?)
}

fn build_child_node(driver: &mut Driver, child: Handle) -> Result<Operation> {
    driver.clone_graph(child, true).map(Operation::ChildGraph)
}

fn build_event_record_node(driver: &mut Driver, event: Handle) -> Result<Operation> {
    driver.get_event(event).and(Ok(Operation::EventRecord(event)))
}

fn build_event_wait_node(driver: &mut Driver, event: Handle) -> Result<Operation> {
    driver.get_event(event).and(Ok(Operation::EventWait(event)))
}

/// `parameters` points to a `CUgraphNodeParams`, which starts with the `CUgraphNodeType`.
fn build_any_node(driver: &mut Driver, parameters: In<u32>) -> Result<Operation> {
    let (node_type, body) = (parameters.read()?, parameters.address() + NODE_BODY_OFFSET);
    let handles = In::<Handle>::from_address(body);
    match node_type {
        0 => build_kernel_node(driver, In::from_address(body)),
        1 => build_copy_operation(driver, In::from_address(body + COPY_OFFSET)),
        2 => build_memset_node(driver, In::from_address(body)),
        3 => build_host_node(driver, In::from_address(body)),
        // The field after the child graph requests a move of ownership instead of a clone.
        4 if In::<u32>::from_address(body + size_of::<Address>()).read()? != 0 => Err(NOT_SUPPORTED),
        4 => build_child_node(driver, handles.read()?),
        5 => Ok(Operation::Empty),
        6 => build_event_wait_node(driver, handles.read()?),
        7 => build_event_record_node(driver, handles.read()?),
        8..=13 => Err(NOT_SUPPORTED),
        _ => Err(INVALID_VALUE),
    }
}

fn add_node(
    out: Out<Handle>,
    graph: Handle,
    dependencies: Vec<Handle>,
    build: impl FnOnce(&mut Driver) -> Result<Operation>,
) -> Status {
    let mut driver = lock_driver()?;
    driver.get_graph(graph)?;
    let mut seen = HashSet::new();
    require(dependencies.iter().all(|&node| driver.is_node_of(graph, node) && seen.insert(node)), INVALID_VALUE)?;
    require(!out.is_null(), INVALID_VALUE)?;
    let operation = build(&mut driver)?;
    out.set(driver.insert_node(graph, dependencies, operation))
}

/// Replaces the operation of `node`, or of its copy in `executable`. The type must not change, and in an executable
/// graph neither may a child graph's topology.
fn update_node(
    executable: Option<Handle>,
    node: Handle,
    build: impl FnOnce(&mut Driver) -> Result<Operation>,
) -> Status {
    let mut driver = lock_driver()?;
    let node = executable.map_or(Ok(node), |executable| driver.find_executable_node(executable, node))?;
    driver.get_node(node)?;
    let operation = build(&mut driver)?;
    let is_compatible = match (&driver.nodes[&node].operation, &operation) {
        (&Operation::ChildGraph(current), &Operation::ChildGraph(updated)) if executable.is_some() => {
            driver.find_topology_change(current, updated).is_none()
        }
        (current, updated) => current.node_type() == updated.node_type(),
    };
    if !is_compatible {
        driver.destroy_operation(&operation);
        return Err(INVALID_VALUE);
    }
    driver.replace_operation(node, operation)
}

/// Defines the calls that add, set and update one type of node. Some take a context, which is not needed here.
macro_rules! node_setters {
    ($($build:ident($parameters:ty $(, $context:ident)?): $add:ident, $([$set:ident])? $update:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $add(
            node: Out<Handle>, graph: Handle, dependencies: In<Handle>, count: usize, parameters: $parameters,
            $($context: Handle)?
        ) -> Status {
            add_node(node, graph, dependencies.to_vec(count)?, |driver| $build(driver, parameters))
        }

        $(#[unsafe(no_mangle)]
        pub extern "C" fn $set(node: Handle, parameters: $parameters) -> Status {
            update_node(None, node, |driver| $build(driver, parameters))
        })?

        #[unsafe(no_mangle)]
        pub extern "C" fn $update(executable: Handle, node: Handle, parameters: $parameters, $($context: Handle)?) -> Status {
            update_node(Some(executable), node, |driver| $build(driver, parameters))
        }
    )*};
}

node_setters! {
    build_any_node(In<u32>): cuGraphAddNode, [cuGraphNodeSetParams] cuGraphExecNodeSetParams;
    build_kernel_node_v1(In<KernelParametersV1>):
        cuGraphAddKernelNode, [cuGraphKernelNodeSetParams] cuGraphExecKernelNodeSetParams;
    build_kernel_node(In<KernelParameters>):
        cuGraphAddKernelNode_v2, [cuGraphKernelNodeSetParams_v2] cuGraphExecKernelNodeSetParams_v2;
    build_copy_operation(In<Copy3D>, _context):
        cuGraphAddMemcpyNode, [cuGraphMemcpyNodeSetParams] cuGraphExecMemcpyNodeSetParams;
    build_memset_node(In<MemsetParameters>, _context):
        cuGraphAddMemsetNode, [cuGraphMemsetNodeSetParams] cuGraphExecMemsetNodeSetParams;
    build_host_node(In<HostParameters>): cuGraphAddHostNode, [cuGraphHostNodeSetParams] cuGraphExecHostNodeSetParams;
    build_child_node(Handle): cuGraphAddChildGraphNode, cuGraphExecChildGraphNodeSetParams;
    build_event_record_node(Handle):
        cuGraphAddEventRecordNode, [cuGraphEventRecordNodeSetEvent] cuGraphExecEventRecordNodeSetEvent;
    build_event_wait_node(Handle):
        cuGraphAddEventWaitNode, [cuGraphEventWaitNodeSetEvent] cuGraphExecEventWaitNodeSetEvent;
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphAddNode_v2(
    node: Out<Handle>,
    graph: Handle,
    dependencies: In<Handle>,
    edge_data: In<EdgeData>,
    count: usize,
    parameters: In<u32>,
) -> Status {
    check_edge_data(edge_data, count)?;
    add_node(node, graph, dependencies.to_vec(count)?, |driver| build_any_node(driver, parameters))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphAddEmptyNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: In<Handle>,
    count: usize,
) -> Status {
    add_node(node, graph, dependencies.to_vec(count)?, |_| Ok(Operation::Empty))
}

macro_rules! node_getters {
    ($($name:ident -> $output:ty: $pattern:pat => $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(node: Handle, out: Out<$output>) -> Status {
            match &lock_driver()?.get_node(node)?.operation {
                $pattern => out.set($value),
                _ => Err(INVALID_VALUE),
            }
        }
    )*};
}

node_getters! {
    cuGraphKernelNodeGetParams -> KernelParametersV1: Operation::Kernel(launch, _) => launch.parameters.v1;
    cuGraphKernelNodeGetParams_v2 -> KernelParameters: Operation::Kernel(launch, _) => launch.parameters;
    cuGraphMemcpyNodeGetParams -> Copy3D: Operation::Copy(copy, _) => **copy;
    cuGraphMemsetNodeGetParams -> MemsetParameters: Operation::Memset(parameters, _) => *parameters;
    cuGraphHostNodeGetParams -> HostParameters: Operation::Host(parameters, _) => *parameters;
    cuGraphChildGraphNodeGetGraph -> Handle: Operation::ChildGraph(child) => *child;
    cuGraphEventRecordNodeGetEvent -> Handle: Operation::EventRecord(event) => *event;
    cuGraphEventWaitNodeGetEvent -> Handle: Operation::EventWait(event) => *event;
}
