//! The input of a reconciliation.

use ipnet::IpNet;
use outboard_config::Name;
use outboard_config::fabric::{Medium, derive_node_address};
use outboard_config::network::Link;
use outboard_sriov::{NodeFabricConfig, PortInventory};

/// A node's network config. The default, for an unconfigured node, is DHCP on every port.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkConfig {
    pub hostname: Option<Name>,
    pub links: Vec<Link>,
    pub fabric: FabricAttachment,
}

/// How a node is attached to the fabric. Ports are identified by interface index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FabricAttachment {
    /// The ports that could carry the fabric. They stay up, because a port that is down reports no carrier.
    pub candidates: Vec<u32>,
    /// The node's fabric address and the one port that holds it. With the same subnet on a second port, replies could
    /// leave through an uncabled port.
    pub address: Option<(IpNet, u32)>,
    pub vlan: Option<u16>,
    /// The ports that a reconciliation must not change.
    pub unmanaged: Vec<u32>,
}

impl FabricAttachment {
    pub fn new(config: &NodeFabricConfig, inventory: &PortInventory) -> Self {
        let primary = inventory.selected().first();
        Self {
            candidates: inventory.candidates.iter().map(|port| port.index).collect(),
            address: primary
                .map(|port| (derive_node_address(&config.cluster, &config.node, port.medium).0, port.index)),
            vlan: config.cluster_settings.vlan.filter(|_| primary.is_some_and(|port| port.medium == Medium::Ethernet)),
            unmanaged: inventory.nvswitch_indices.clone(),
        }
    }
}
