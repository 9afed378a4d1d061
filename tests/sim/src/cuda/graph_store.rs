//! Creates, clones, sorts and destroys graphs and their nodes.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::abi::Handle;
use crate::error::*;
use crate::state::*;

impl Driver {
    pub fn get_graph(&mut self, graph: Handle) -> Result<&mut Graph> {
        self.graphs.get_mut(&graph).ok_or(INVALID_VALUE)
    }

    pub fn get_node(&mut self, node: Handle) -> Result<&mut Node> {
        self.nodes.get_mut(&node).ok_or(INVALID_VALUE)
    }

    pub fn create_graph(&mut self) -> Handle {
        let handle = self.create_handle();
        self.graphs.insert(handle, Graph::default());
        handle
    }

    pub fn is_node_of(&self, graph: Handle, node: Handle) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.graph == graph)
    }

    /// `graph` must exist and contain `dependencies`.
    pub fn insert_node(&mut self, graph: Handle, dependencies: Vec<Handle>, operation: Operation) -> Handle {
        let handle = self.create_handle();
        self.graphs.get_mut(&graph).expect("the caller has validated the graph").nodes.push(handle);
        self.nodes.insert(handle, Node { graph, dependencies, operation, is_enabled: true });
        handle
    }

    /// Copies `original` and its child graphs.
    pub fn clone_graph(&mut self, original: Handle, is_embedded: bool) -> Result<Handle> {
        let Graph { nodes, user_objects, .. } = self.get_graph(original)?;
        let (original_nodes, user_objects, clone) = (nodes.clone(), user_objects.clone(), self.create_graph());
        let mut cloned_nodes = HashMap::new();
        for &node in &original_nodes {
            let operation = self.clone_operation(node)?;
            cloned_nodes.insert(node, self.insert_node(clone, Vec::new(), operation));
        }
        for node in &original_nodes {
            let Node { dependencies, is_enabled, .. } = &self.nodes[node];
            let state = (dependencies.iter().map(|dependency| cloned_nodes[dependency]).collect(), *is_enabled);
            let cloned_node = self.get_node(cloned_nodes[node])?;
            (cloned_node.dependencies, cloned_node.is_enabled) = state;
        }
        let graph = self.get_graph(clone)?;
        (graph.cloned_nodes, graph.user_objects, graph.is_embedded) = (cloned_nodes, user_objects, is_embedded);
        Ok(clone)
    }

    /// Copies the operation of `node`, including the graph that a child graph node owns.
    pub fn clone_operation(&mut self, node: Handle) -> Result<Operation> {
        match self.get_node(node)?.operation.clone() {
            Operation::ChildGraph(child) => self.clone_graph(child, true).map(Operation::ChildGraph),
            operation => Ok(operation),
        }
    }

    pub fn destroy_operation(&mut self, operation: &Operation) {
        if let &Operation::ChildGraph(child) = operation {
            self.destroy_graph(child);
        }
    }

    /// Replaces the operation of `node`, which must exist.
    pub fn replace_operation(&mut self, node: Handle, operation: Operation) -> Status {
        let previous = std::mem::replace(&mut self.get_node(node)?.operation, operation);
        self.destroy_operation(&previous);
        Ok(())
    }

    pub fn destroy_graph(&mut self, graph: Handle) {
        for handle in self.graphs.remove(&graph).map(|graph| graph.nodes).unwrap_or_default() {
            if let Some(node) = self.nodes.remove(&handle) {
                self.destroy_operation(&node.operation);
            }
        }
    }

    /// Returns every `(dependency, dependent)` pair of `graph`.
    pub fn list_edges(&self, graph: Handle) -> Result<Vec<(Handle, Handle)>> {
        let nodes = self.graphs.get(&graph).ok_or(INVALID_VALUE)?.nodes.iter();
        Ok(nodes.flat_map(|&to| self.nodes[&to].dependencies.iter().map(move |&from| (from, to))).collect())
    }

    /// Returns the nodes that have no dependents.
    pub fn list_leaf_nodes(&self, graph: Handle) -> Result<Vec<Handle>> {
        let inner_nodes: HashSet<_> = self.list_edges(graph)?.into_iter().map(|(from, _)| from).collect();
        Ok(self.graphs[&graph].nodes.iter().copied().filter(|node| !inner_nodes.contains(node)).collect())
    }

    /// Sorts the nodes topologically, preferring older ones. Fails if `graph` has a cycle.
    pub fn sort_nodes(&self, graph: Handle) -> Result<Vec<Handle>> {
        let (mut dependents, mut pending_counts) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, usize>::new());
        for (from, to) in self.list_edges(graph)? {
            dependents.entry(from).or_default().push(to);
            *pending_counts.entry(to).or_default() += 1;
        }
        let nodes = &self.graphs[&graph].nodes;
        // Handles increase with the time of creation.
        let mut ready: BTreeSet<_> = nodes.iter().copied().filter(|node| !pending_counts.contains_key(node)).collect();
        let mut sorted = Vec::with_capacity(nodes.len());
        while let Some(node) = ready.pop_first() {
            sorted.push(node);
            for dependent in dependents.remove(&node).unwrap_or_default() {
                let pending_count = pending_counts.entry(dependent).or_default();
                *pending_count -= 1;
                if *pending_count == 0 {
                    ready.insert(dependent);
                }
            }
        }
        require(sorted.len() == nodes.len(), INVALID_VALUE).and(Ok(sorted))
    }
}
