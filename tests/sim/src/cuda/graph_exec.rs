//! Executable graphs.
//!
//! A launch runs the nodes sequentially in a topological order. Independent branches do not overlap, so a node that
//! waits for a parallel branch can deadlock.

use std::collections::HashMap;

use crate::abi::{Handle, Out};
use crate::error::*;
use crate::queue::{Fence, Work};
use crate::state::*;

/// `CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD`.
const FLAG_UPLOAD: u64 = 2;

// Values of `CUgraphExecUpdateResult`.
const UPDATE_TOPOLOGY_CHANGED: u32 = 2;
const UPDATE_NODE_TYPE_CHANGED: u32 = 3;

/// `CUgraphExecUpdateResultInfo`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct UpdateResult {
    result: u32,
    error_node: Handle,
    error_from_node: Handle,
}

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[repr(C)]
pub struct InstantiateParameters {
    flags: u64,
    upload_stream: Handle,
    error_node: Handle,
    /// 0 for success, 1 for an error.
    result: u32,
}

impl Driver {
    fn get_executable(&mut self, executable: Handle) -> Result<&mut ExecutableGraph> {
        self.executable_graphs.get_mut(&executable).ok_or(INVALID_VALUE)
    }

    /// Returns the executable graph's copy of `original_node`, which must still exist.
    pub fn find_executable_node(&mut self, executable: Handle, original_node: Handle) -> Result<Handle> {
        let graph = self.get_executable(executable)?.graph;
        self.get_node(original_node)?;
        self.get_graph(graph)?.cloned_nodes.get(&original_node).copied().ok_or(INVALID_VALUE)
    }

    /// Appends the enabled operations of `graph` and its children in execution order. The last one of each graph keeps
    /// its user objects alive.
    fn flatten_graph(&self, graph: Handle, operations: &mut Vec<Operation>) -> Status {
        for node in self.sort_nodes(graph)?.iter().map(|node| &self.nodes[node]).filter(|node| node.is_enabled) {
            match &node.operation {
                &Operation::ChildGraph(child) => self.flatten_graph(child, operations)?,
                operation => operations.push(operation.clone()),
            }
        }
        let keep_alive = Work::keep_alive(self.graphs[&graph].user_objects.clone());
        operations.push(Operation::Host(HostParameters { function: None, data: 0 }, keep_alive));
        Ok(())
    }

    /// Pairs the nodes of two graphs in the order of creation. Returns the first difference in topology or node type.
    pub fn find_topology_change(&self, current: Handle, updated: Handle) -> Option<UpdateResult> {
        let (current_nodes, updated_nodes) = (&self.graphs[&current].nodes, &self.graphs[&updated].nodes);
        let create_failure = |result, error_node| Some(UpdateResult { result, error_node, error_from_node: 0 });
        if current_nodes.len() != updated_nodes.len() {
            return create_failure(UPDATE_TOPOLOGY_CHANGED, 0);
        }
        let counterparts: HashMap<_, _> = current_nodes.iter().zip(updated_nodes).collect();
        current_nodes.iter().zip(updated_nodes).find_map(|(current_node, &handle)| {
            let (current, updated) = (&self.nodes[current_node], &self.nodes[&handle]);
            if !current.dependencies.iter().map(|dependency| counterparts[dependency]).eq(&updated.dependencies) {
                return create_failure(UPDATE_TOPOLOGY_CHANGED, handle);
            }
            match (&current.operation, &updated.operation) {
                (&Operation::ChildGraph(current), &Operation::ChildGraph(updated)) => {
                    self.find_topology_change(current, updated)
                }
                (current, updated) if current.node_type() == updated.node_type() => None,
                _ => create_failure(UPDATE_NODE_TYPE_CHANGED, handle),
            }
        })
    }

    /// Queues `batch` as one stream operation.
    fn enqueue_batch(&mut self, stream: Handle, dependency: Option<Fence>, batch: Vec<Work>) -> Result<Fence> {
        let work = Work::new_unconditional(move |sticky_error| batch.iter().for_each(|work| work.run(sticky_error)));
        self.enqueue_work(stream, dependency, work)
    }
}

fn instantiate_graph(out: Out<Handle>, graph: Handle, flags: u64) -> Status {
    let mut driver = lock_driver()?;
    driver.get_current_context()?;
    require(flags < 16 && !out.is_null(), INVALID_VALUE)?;
    // This fails if the graph or one of its children has a cycle.
    driver.flatten_graph(graph, &mut Vec::new())?;
    let (graph, handle) = (driver.clone_graph(graph, true)?, driver.create_handle());
    driver.executable_graphs.insert(handle, ExecutableGraph { graph, flags: flags & !FLAG_UPLOAD, last_launch: None });
    out.set(handle)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) -> Status {
    instantiate_graph(executable, graph, flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiate_v2(
    executable: Out<Handle>,
    graph: Handle,
    _error_node: Out<Handle>,
    _log: Out<u8>,
    _log_capacity: usize,
) -> Status {
    instantiate_graph(executable, graph, 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithParams(
    executable: Out<Handle>,
    graph: Handle,
    parameters: Option<&mut InstantiateParameters>,
) -> Status {
    let parameters = parameters.ok_or(INVALID_VALUE)?;
    if parameters.flags & FLAG_UPLOAD != 0 {
        lock_driver()?.resolve_stream(parameters.upload_stream)?;
    }
    let status = instantiate_graph(executable, graph, parameters.flags);
    (parameters.error_node, parameters.result) = (0, status.is_err().into());
    status
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    let mut driver = lock_driver()?;
    let graph = driver.executable_graphs.remove(&executable).ok_or(INVALID_VALUE)?.graph;
    driver.destroy_graph(graph);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecGetFlags(executable: Handle, flags: Out<u64>) -> Status {
    flags.set(lock_driver()?.get_executable(executable)?.flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    let mut driver = lock_driver()?;
    driver.get_executable(executable)?;
    driver.enqueue_work(stream, None, Work::keep_alive(())).map(drop)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    let mut driver = lock_driver()?;
    let ExecutableGraph { graph, last_launch, .. } = driver.get_executable(executable)?;
    let (graph, mut dependency) = (*graph, last_launch.clone());
    let stream = driver.resolve_stream(stream)?;
    if driver.get_captured_graph(stream).is_some() {
        let child = driver.clone_graph(graph, true)?;
        return driver.capture_operation(stream, Operation::ChildGraph(child));
    }
    let (mut operations, mut batch) = (Vec::new(), Vec::new());
    driver.flatten_graph(graph, &mut operations)?;
    for operation in operations {
        // An event node takes effect at launch time, so it ends the batch and is queued separately.
        if matches!(operation, Operation::EventRecord(_) | Operation::EventWait(_)) {
            driver.enqueue_batch(stream, dependency.take(), std::mem::take(&mut batch))?;
        }
        match operation {
            Operation::EventRecord(event) => _ = driver.enqueue_event_record(event, stream)?,
            Operation::EventWait(event) => _ = driver.enqueue_event_wait(event, stream)?,
            operation => batch.extend(operation.into_work()),
        }
    }
    let fence = driver.enqueue_batch(stream, dependency, batch)?;
    driver.get_executable(executable)?.last_launch = Some(fence.clone());
    drop(driver);
    fence.wait_for_capacity();
    Ok(())
}

/// Returns the reason if `updated` is incompatible. Nodes keep their enabled state.
fn update_executable(executable: Handle, updated: Handle) -> Result<Option<UpdateResult>> {
    let mut driver = lock_driver()?;
    let current = driver.get_executable(executable)?.graph;
    let updated_nodes = driver.get_graph(updated)?.nodes.clone();
    if let Some(failure) = driver.find_topology_change(current, updated) {
        return Ok(Some(failure));
    }
    for (current_node, updated_node) in driver.get_graph(current)?.nodes.clone().into_iter().zip(updated_nodes) {
        let operation = driver.clone_operation(updated_node)?;
        driver.replace_operation(current_node, operation)?;
    }
    driver.get_graph(current)?.user_objects = driver.get_graph(updated)?.user_objects.clone();
    Ok(None)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, result: Out<UpdateResult>) -> Status {
    require(!result.is_null(), INVALID_VALUE)?;
    let failure = update_executable(executable, graph)?;
    result.set(failure.unwrap_or_default()).and(require(failure.is_none(), GRAPH_EXEC_UPDATE_FAILURE))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecUpdate(
    executable: Handle,
    graph: Handle,
    error_node: Out<Handle>,
    result: Out<u32>,
) -> Status {
    let failure = update_executable(executable, graph)?;
    error_node.set_if_non_null(failure.unwrap_or_default().error_node);
    result.set_if_non_null(failure.unwrap_or_default().result);
    require(failure.is_none(), GRAPH_EXEC_UPDATE_FAILURE)
}

/// Only kernel, copy and memset nodes can be disabled.
fn get_switchable_node(driver: &mut Driver, executable: Handle, original_node: Handle) -> Result<&mut Node> {
    let handle = driver.find_executable_node(executable, original_node)?;
    let node = driver.get_node(handle)?;
    require(
        matches!(node.operation, Operation::Kernel(..) | Operation::Copy(..) | Operation::Memset(..)),
        INVALID_VALUE,
    )?;
    Ok(node)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphNodeSetEnabled(executable: Handle, node: Handle, is_enabled: u32) -> Status {
    get_switchable_node(&mut *lock_driver()?, executable, node)?.is_enabled = is_enabled != 0;
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphNodeGetEnabled(executable: Handle, node: Handle, is_enabled: Out<u32>) -> Status {
    is_enabled.set(get_switchable_node(&mut *lock_driver()?, executable, node)?.is_enabled.into())
}
