//! The structure of graphs: their lifetime, nodes and edges. Only edges of the default type are supported.

use std::fmt::Write;

use crate::abi::{CStrPtr, Handle, In, Out};
use crate::error::*;
use crate::state::*;

/// `CUgraphEdgeData`, which is 0 for the default type.
pub type EdgeData = u64;

pub fn check_edge_data(edge_data: In<EdgeData>, count: usize) -> Status {
    require(edge_data.is_null() || edge_data.to_vec(count)?.iter().all(|&data| data == 0), NOT_SUPPORTED)
}

/// Writes `handles` to `out`, whose capacity is in `count`, and pads it with nulls. A null `out` queries their number.
fn write_handles(
    mut handles: Vec<Handle>,
    out: Out<Handle>,
    edge_data: Out<EdgeData>,
    count: Option<&mut usize>,
) -> Status {
    let count = count.ok_or(INVALID_VALUE)?;
    if out.is_null() {
        *count = handles.len();
        return Ok(());
    }
    let capacity = *count;
    *count = handles.len().min(capacity);
    handles.resize(capacity, 0);
    if !edge_data.is_null() {
        edge_data.set_slice(&vec![0; capacity])?;
    }
    out.set_slice(&handles)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphCreate(graph: Out<Handle>, flags: u32) -> Status {
    let mut driver = lock_driver()?;
    require(flags == 0 && !graph.is_null(), INVALID_VALUE)?;
    graph.set(driver.create_graph())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    let mut driver = lock_driver()?;
    require(!driver.captures.contains_key(&graph), ILLEGAL_STATE)?;
    require(!driver.get_graph(graph)?.is_embedded, INVALID_VALUE)?;
    driver.destroy_graph(graph);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphClone(clone: Out<Handle>, graph: Handle) -> Status {
    require(!clone.is_null(), INVALID_VALUE)?;
    clone.set(lock_driver()?.clone_graph(graph, false)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphNodeFindInClone(out: Out<Handle>, original_node: Handle, clone: Handle) -> Status {
    let mut driver = lock_driver()?;
    let node = *driver.get_graph(clone)?.cloned_nodes.get(&original_node).ok_or(INVALID_VALUE)?;
    driver.get_node(original_node)?;
    driver.get_node(node)?;
    out.set(node)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroyNode(handle: Handle) -> Status {
    let mut driver = lock_driver()?;
    let node = driver.nodes.remove(&handle).ok_or(INVALID_VALUE)?;
    driver.destroy_operation(&node.operation);
    driver.get_graph(node.graph)?.nodes.retain(|&other| other != handle);
    for other in driver.get_graph(node.graph)?.nodes.clone() {
        driver.get_node(other)?.dependencies.retain(|&dependency| dependency != handle);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphNodeGetType(node: Handle, node_type: Out<u32>) -> Status {
    node_type.set(lock_driver()?.get_node(node)?.operation.node_type())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Option<&mut usize>) -> Status {
    write_handles(lock_driver()?.get_graph(graph)?.nodes.clone(), nodes, Out::NULL, count)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphGetRootNodes(graph: Handle, nodes: Out<Handle>, count: Option<&mut usize>) -> Status {
    let mut driver = lock_driver()?;
    let mut roots = driver.get_graph(graph)?.nodes.clone();
    roots.retain(|node| driver.nodes[node].dependencies.is_empty());
    write_handles(roots, nodes, Out::NULL, count)
}

fn get_edges(
    graph: Handle,
    [from, to]: [Out<Handle>; 2],
    edge_data: Out<EdgeData>,
    count: Option<&mut usize>,
) -> Status {
    let (sources, targets) = lock_driver()?.list_edges(graph)?.into_iter().unzip();
    require(from.is_null() == to.is_null(), INVALID_VALUE)?;
    write_handles(sources, from, Out::NULL, count.as_deref().copied().as_mut())?;
    write_handles(targets, to, edge_data, count)
}

fn get_dependencies(node: Handle, out: Out<Handle>, edge_data: Out<EdgeData>, count: Option<&mut usize>) -> Status {
    write_handles(lock_driver()?.get_node(node)?.dependencies.clone(), out, edge_data, count)
}

fn get_dependents(node: Handle, out: Out<Handle>, edge_data: Out<EdgeData>, count: Option<&mut usize>) -> Status {
    let mut driver = lock_driver()?;
    let graph = driver.get_node(node)?.graph;
    let dependents = driver.list_edges(graph)?.into_iter().filter_map(|(from, to)| (from == node).then_some(to));
    write_handles(dependents.collect(), out, edge_data, count)
}

/// Adds the edges if `is_addition`, and otherwise removes them. Changes nothing unless that is valid for all of them.
fn update_edges(graph: Handle, [from, to]: [In<Handle>; 2], count: usize, is_addition: bool) -> Status {
    let mut driver = lock_driver()?;
    driver.get_graph(graph)?;
    let edges: Vec<_> = from.to_vec(count)?.into_iter().zip(to.to_vec(count)?).collect();
    for (index, &(from, to)) in edges.iter().enumerate() {
        require(from != to && driver.is_node_of(graph, from) && driver.is_node_of(graph, to), INVALID_VALUE)?;
        let exists = driver.nodes[&to].dependencies.contains(&from);
        require(exists != is_addition && !edges[..index].contains(&(from, to)), INVALID_VALUE)?;
    }
    for (from, to) in edges {
        let dependencies = &mut driver.get_node(to)?.dependencies;
        if is_addition { dependencies.push(from) } else { dependencies.retain(|&other| other != from) }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphGetEdges(
    graph: Handle,
    from: Out<Handle>,
    to: Out<Handle>,
    count: Option<&mut usize>,
) -> Status {
    get_edges(graph, [from, to], Out::NULL, count)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphGetEdges_v2(
    graph: Handle,
    from: Out<Handle>,
    to: Out<Handle>,
    edge_data: Out<EdgeData>,
    count: Option<&mut usize>,
) -> Status {
    get_edges(graph, [from, to], edge_data, count)
}

macro_rules! neighbor_queries {
    ($($v1:ident, $v2:ident => $query:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $v1(node: Handle, nodes: Out<Handle>, count: Option<&mut usize>) -> Status {
            $query(node, nodes, Out::NULL, count)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $v2(node: Handle, nodes: Out<Handle>, edge_data: Out<EdgeData>, count: Option<&mut usize>) -> Status {
            $query(node, nodes, edge_data, count)
        }
    )*};
}

neighbor_queries! {
    cuGraphNodeGetDependencies, cuGraphNodeGetDependencies_v2 => get_dependencies;
    cuGraphNodeGetDependentNodes, cuGraphNodeGetDependentNodes_v2 => get_dependents;
}

macro_rules! edge_updates {
    ($($v1:ident, $v2:ident => is_addition: $is_addition:literal;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $v1(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) -> Status {
            update_edges(graph, [from, to], count, $is_addition)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $v2(graph: Handle, from: In<Handle>, to: In<Handle>, edge_data: In<EdgeData>, count: usize) -> Status {
            check_edge_data(edge_data, count)?;
            update_edges(graph, [from, to], count, $is_addition)
        }
    )*};
}

edge_updates! {
    cuGraphAddDependencies, cuGraphAddDependencies_v2 => is_addition: true;
    cuGraphRemoveDependencies, cuGraphRemoveDependencies_v2 => is_addition: false;
}

/// Prints only the topology, whatever the flags.
#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDebugDotPrint(graph: Handle, path: CStrPtr, _flags: u32) -> Status {
    let mut driver = lock_driver()?;
    let mut text = String::from("digraph dot {\n");
    driver.get_graph(graph)?.nodes.iter().for_each(|node| _ = writeln!(text, "\"{node:x}\";"));
    driver.list_edges(graph)?.iter().for_each(|(from, to)| _ = writeln!(text, "\"{from:x}\" -> \"{to:x}\";"));
    std::fs::write(&*path.get()?.to_string_lossy(), text + "}\n").or(Err(OPERATING_SYSTEM))
}
