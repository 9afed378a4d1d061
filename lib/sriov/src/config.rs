//! The fabric settings that apply to one node.

use std::net::{IpAddr, Ipv6Addr};

use outboard_config::fabric::{Fabric, Medium, NodeFabric, derive_node_address};
use outboard_config::{Config, Name, Node};

/// The parts of the cluster file that determine one node's fabric setup.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFabricConfig {
    pub cluster: Name,
    pub node: Name,
    /// The `[fabric]` table.
    pub cluster_settings: Fabric,
    /// The node's `[node.fabric]` table.
    pub node_settings: NodeFabric,
    /// The number of the node's VMs that request a VF, or `None` if the node is not a VM host.
    pub vm_count: Option<usize>,
    /// The other nodes that serve GPUs.
    pub gpu_servers: Vec<Name>,
}

impl NodeFabricConfig {
    pub fn new(config: &Config, node: &Node) -> Self {
        let vm_count = config.vms.iter().filter(|vm| vm.host == node.name && vm.requests_vf()).count();
        Self {
            cluster: config.cluster.name.clone(),
            node: node.name.clone(),
            cluster_settings: config.fabric.clone(),
            node_settings: node.fabric.clone(),
            vm_count: node.role.hosts_vms().then_some(vm_count),
            gpu_servers: config
                .gpu_servers()
                .map(|server| server.name.clone())
                .filter(|name| *name != node.name)
                .collect(),
        }
    }

    /// Returns the addresses of the other GPU servers on a fabric of `medium`.
    pub(crate) fn list_server_addresses(&self, medium: Medium) -> Vec<Ipv6Addr> {
        let get_address = |server| match derive_node_address(&self.cluster, server, medium).0.addr() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        self.gpu_servers.iter().map(get_address).collect()
    }

    /// Returns whether `ip` is a link-local or fabric address, which the operator did not configure.
    pub(crate) fn is_automatic_address(&self, ip: IpAddr) -> bool {
        let is_on_fabric = |medium| derive_node_address(&self.cluster, &self.node, medium).0.contains(&ip);
        matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
            || is_on_fabric(Medium::Infiniband)
            || is_on_fabric(Medium::Ethernet)
    }

    /// Returns whether `fabric.ports` lists `port_name`.
    pub(crate) fn lists_port(&self, port_name: &str) -> bool {
        self.node_settings.ports.iter().any(|name| name.as_str() == port_name)
    }
}
