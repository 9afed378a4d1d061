//! Selection of the ports that carry the fabric.

use std::cmp::Reverse;

use outboard_config::fabric::Medium;

use crate::config::NodeFabricConfig;
use crate::port::Port;
use crate::scanner::PortScanner;
use crate::system::{Linux, System};

/// A snapshot of a machine's ports, ranked by their suitability for the fabric.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortInventory {
    /// The ports of the machine's highest tier, or those that `fabric.ports` lists, in descending rank.
    pub candidates: Vec<Port>,
    /// The number of leading `candidates` that share the highest rank and therefore carry the fabric.
    selected_count: usize,
    pub others: Vec<Port>,
    /// The indices of the management interfaces of an HGX board's NVSwitches.
    pub nvswitch_indices: Vec<u32>,
}

impl PortInventory {
    pub fn scan(config: &NodeFabricConfig) -> Self {
        Self::scan_system(&Linux, config)
    }

    pub(crate) fn scan_system(system: &dyn System, config: &NodeFabricConfig) -> Self {
        let addresses = system.list_addresses().into_iter().filter(|(_, ip)| !config.is_automatic_address(*ip));
        let scanner =
            PortScanner { root: system.root(), addressed_interfaces: addresses.map(|(name, _)| name).collect() };
        let (mut ports, nvswitch_indices) = scanner.scan_ports(|name| config.lists_port(name));

        let best_tier = ports.iter().filter_map(|port| compute_tier(config, port)).max();
        let mut candidates: Vec<_> =
            ports.extract_if(.., |port| best_tier.is_some() && compute_tier(config, port) == best_tier).collect();
        let is_automatic = config.node_settings.ports.is_empty();
        let rank =
            |port: &Port| (port.is_active(), port.has_link(), is_automatic.then_some((port.speed_mbps, !port.managed)));
        candidates.sort_by_key(|port| (Reverse(rank(port)), port.index));
        let selected_count = candidates.iter().take_while(|port| rank(port) == rank(&candidates[0])).count();
        Self { candidates, selected_count, others: ports, nvswitch_indices }
    }

    /// Returns the ports that carry the fabric. The first holds the node's fabric address.
    pub fn selected(&self) -> &[Port] {
        &self.candidates[..self.selected_count]
    }

    /// Iterates over all ports, candidates first.
    pub fn iter(&self) -> impl Iterator<Item = &Port> {
        self.candidates.iter().chain(&self.others)
    }
}

/// Rates the type of `port` for fabric use. A higher tier is better, and `None` means that the port is unusable.
fn compute_tier(config: &NodeFabricConfig, port: &Port) -> Option<u8> {
    let is_infiniband = port.medium == Medium::Infiniband;
    if !config.node_settings.ports.is_empty() {
        return config.lists_port(&port.name).then_some(is_infiniband.into());
    }
    let has_hardware_rdma = port.rdma.as_ref().is_some_and(|rdma| !rdma.is_software);
    let has_sriov = port.adapter.as_ref().is_some_and(|adapter| adapter.max_vfs > 0);
    let tiers = [(is_infiniband, 3), (has_hardware_rdma, 2), (has_sriov, 1), (config.cluster_settings.soft_roce, 0)];
    tiers.into_iter().find_map(|(applies, tier)| applies.then_some(tier))
}
