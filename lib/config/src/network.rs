//! The keys that describe a node's network.

use std::net::IpAddr;

use outboard_types::{Cidr, Guid, LinkName, Mac};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[node.link]] table")]
pub struct Link {
    /// The interface's name. The port with the given `mac` or `guid` is renamed to it, and a bond or VLAN is created
    /// under it. Otherwise it is the kernel's name, such as `eth0`, which can change when a machine has several ports.
    pub name: LinkName,
    /// Selects an Ethernet port by its permanent MAC address.
    pub mac: Option<Mac>,
    /// Selects an InfiniBand port by its port GUID.
    pub guid: Option<Guid>,
    /// Makes this an LACP (802.3ad) bond of the named ports.
    pub bond: Option<Vec<LinkName>>,
    /// Makes this an 802.1Q VLAN.
    pub vlan: Option<Vlan>,
    /// Static IPv4 and IPv6 addresses. Every link also gets an IPv6 link-local address.
    #[serde(default)]
    pub addresses: Vec<Cidr>,
    /// Whether to request an IPv4 address by DHCP. The default is yes, unless the link has static addresses, belongs to
    /// a bond or carries a VLAN.
    pub dhcp: Option<bool>,
    /// The default route's next hop.
    pub gateway: Option<IpAddr>,
    /// The largest packet in bytes. The default is what DHCP offers, or else 1500; on InfiniBand, the subnet's.
    #[schemars(range(min = 1280, max = 65520))]
    pub mtu: Option<u32>,
    /// Additional routes through this link.
    #[serde(default)]
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { parent = \"eth0\", id = 10 }")]
pub struct Vlan {
    /// The port or bond that carries it.
    pub parent: LinkName,
    /// The VLAN ID.
    #[schemars(range(min = 1, max = 4094))]
    pub id: u16,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { to = \"198.51.100.0/24\", via = \"192.0.2.1\" }")]
pub struct Route {
    /// The destination network.
    pub to: Cidr,
    /// The next hop. With none, the destination is on this link.
    pub via: Option<IpAddr>,
    /// Of two routes to one destination, the one with the lower metric is used.
    pub metric: Option<u32>,
}

impl Link {
    /// The port with the kernel's name `name`, and no other key set.
    pub fn with_name(name: LinkName) -> Self {
        let (addresses, routes) = (Vec::new(), Vec::new());
        Self {
            name,
            mac: None,
            guid: None,
            bond: None,
            vlan: None,
            addresses,
            dhcp: None,
            gateway: None,
            mtu: None,
            routes,
        }
    }

    pub fn bond_members(&self) -> &[LinkName] {
        self.bond.as_deref().unwrap_or_default()
    }

    /// The bond among `links` that this link belongs to.
    pub fn find_parent_bond<'a>(&self, links: &'a [Link]) -> Option<&'a Link> {
        links.iter().find(|other| other.bond_members().contains(&self.name))
    }

    /// Whether this link, one of its node's `links`, runs DHCP.
    pub fn uses_dhcp(&self, links: &[Link]) -> bool {
        let carries_vlan = links.iter().filter_map(|other| other.vlan.as_ref()).any(|vlan| vlan.parent == self.name);
        self.resolve_dhcp(carries_vlan || self.find_parent_bond(links).is_some())
    }

    /// `is_lower_link` is whether this link carries a VLAN or is a member of a bond.
    pub(crate) fn resolve_dhcp(&self, is_lower_link: bool) -> bool {
        self.dhcp.unwrap_or(self.addresses.is_empty() && !is_lower_link)
    }
}
