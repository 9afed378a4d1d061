//! Derives each interface's desired state from the config and the DHCP leases.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use outboard_config::LinkName;
use outboard_config::network::Link;

use crate::config::NetworkConfig;
use crate::dhcp::Leases;
use crate::state::{Interface, InterfaceKind, Route, State};

const ETHERNET_MTU: u32 = 1500;
/// Routes without a metric rank by their link's index in the cluster file, and all rank before DHCP routes.
const STATIC_METRIC: u32 = 100;
const DHCP_METRIC: u32 = 1000;

#[derive(Debug, Default)]
pub(crate) struct DesiredInterface {
    pub name: String,
    pub up: bool,
    pub bond: Option<String>,
    pub mtu: Option<u32>,
    pub dhcp: bool,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<Route>,
}

/// The links of the config, matched with the interfaces that exist.
pub(crate) struct LinkMatches<'a> {
    config: &'a NetworkConfig,
    /// The configured links, followed by the ports that appear only as a bond member or VLAN parent.
    pub links: Vec<Link>,
    /// The interface of each entry of `links`, if it exists.
    pub interfaces: Vec<Option<&'a Interface>>,
    /// The fabric port, or the bond that contains it.
    pub fabric_base: Option<&'a Interface>,
    /// `fabric_base`, or the fabric VLAN on top of it.
    pub fabric: Option<&'a Interface>,
}

impl<'a> LinkMatches<'a> {
    pub fn new(config: &'a NetworkConfig, state: &'a State) -> Self {
        let mut links = config.links.clone();
        for link in &config.links {
            for name in link.bond_members().iter().chain(link.vlan.as_ref().map(|vlan| &vlan.parent)) {
                if !links.iter().any(|link| link.name == *name) {
                    links.push(Link::with_name(name.clone()));
                }
            }
        }
        let interfaces = links.iter().map(|link| match_interface(link, &links, state)).collect();
        let mut matches = Self { config, links, interfaces, fabric_base: None, fabric: None };
        let port = config
            .fabric
            .address
            .and_then(|(_, port)| state.interfaces.iter().find(|interface| interface.index == port));
        let bond = port.and_then(|port| matches.links[matches.find_link_index(port)?].find_parent_bond(&matches.links));
        matches.fabric_base = bond.map_or(port, |bond| matches.find_interface(bond.name.as_str()));
        matches.fabric = match (matches.fabric_base, config.fabric.vlan) {
            (Some(base), Some(id)) => state
                .interfaces
                .iter()
                .find(|interface| interface.kind == InterfaceKind::Vlan { parent: base.index, id }),
            (base, _) => base,
        };
        matches
    }

    pub fn find_interface(&self, name: &str) -> Option<&'a Interface> {
        self.interfaces[self.links.iter().position(|link| link.name.as_str() == name)?]
    }

    fn find_link_index(&self, interface: &Interface) -> Option<usize> {
        self.interfaces.iter().position(|entry| entry.is_some_and(|matched| matched.index == interface.index))
    }

    /// Returns the desired state of `interface`, or `None` for a bond or VLAN that should not exist.
    pub fn derive_desired_state(&self, interface: &Interface, leases: &Leases) -> Option<DesiredInterface> {
        let on_fabric = self.fabric.is_some_and(|fabric| fabric.index == interface.index);
        let mut desired = match self.find_link_index(interface) {
            Some(link_index) => self.derive_configured(link_index, interface),
            None if interface.is_port() => self.derive_unconfigured(interface),
            None if on_fabric => {
                let mtu = self.fabric_base.map(|base| base.mtu);
                DesiredInterface { name: interface.name.clone(), up: true, mtu, ..DesiredInterface::default() }
            }
            None => return None,
        };
        desired.addresses.extend(self.config.fabric.address.filter(|_| on_fabric).map(|(address, _)| address));
        if let Some(lease) = leases.get(&interface.index).filter(|_| desired.dhcp) {
            let metric = DHCP_METRIC + interface.index;
            desired.mtu = desired.mtu.or(lease.mtu);
            desired.addresses.push(lease.address.into());
            let mut add_route = |to: Ipv4Net, via: Option<Ipv4Addr>| {
                let route = Route { to: to.into(), via: via.map(IpAddr::V4), interface: interface.index, metric };
                if !desired.routes.iter().any(|other| (other.to, other.metric) == (route.to, metric)) {
                    desired.routes.push(route);
                }
            };
            for &(to, via) in &lease.routes {
                if let Some(router) = via.filter(|router| !lease.address.contains(router)) {
                    add_route(router.into(), None);
                }
                add_route(to, via);
            }
        }
        // Reset an MTU that the config no longer sets, or a rollback would not undo it. IPoIB gets its MTU from the
        // subnet manager, and a bond sets the MTU of its members.
        if interface.kind != InterfaceKind::Infiniband && desired.bond.is_none() {
            let parent = self.find_link_index(interface).and_then(|link_index| self.links[link_index].vlan.as_ref());
            let parent_mtu = parent.and_then(|vlan| self.find_interface(vlan.parent.as_str())).map(|parent| parent.mtu);
            desired.mtu = Some(desired.mtu.unwrap_or(ETHERNET_MTU).min(parent_mtu.unwrap_or(u32::MAX)));
        }
        // A route with a next hop cannot be added before the link has an address.
        let has_ipv4 = desired.addresses.iter().any(|address| address.addr().is_ipv4());
        desired.routes.retain(|route| has_ipv4 || !route.via.is_some_and(|via| via.is_ipv4()));
        desired.routes.sort_by_key(|route| route.via.is_some());
        Some(desired)
    }

    fn derive_configured(&self, link_index: usize, interface: &Interface) -> DesiredInterface {
        let link = &self.links[link_index];
        let default_metric = STATIC_METRIC + u32::try_from(link_index).unwrap_or(0);
        // IPv6 stores a metric of 0 as 1024, so the observed route would never match the desired one.
        let route = |to, via, metric: Option<u32>| Route {
            to,
            via,
            interface: interface.index,
            metric: metric.unwrap_or(default_metric).max(1),
        };
        let default_destination = |via| match via {
            IpAddr::V4(_) => IpNet::from(Ipv4Net::default()),
            IpAddr::V6(_) => Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let routes = link.routes.iter().map(|configured| route(configured.to.0, configured.via, configured.metric));
        DesiredInterface {
            name: link.name.to_string(),
            up: true,
            bond: link.find_parent_bond(&self.links).map(|bond| bond.name.to_string()),
            mtu: link.mtu,
            dhcp: link.uses_dhcp(&self.links),
            addresses: link.addresses.iter().map(|cidr| cidr.0).collect(),
            routes: routes.chain(link.gateway.map(|via| route(default_destination(via), Some(via), None))).collect(),
        }
    }

    fn derive_unconfigured(&self, port: &Interface) -> DesiredInterface {
        // This also keeps a node reachable if none of its configured ports exists.
        let no_ethernet = !self.interfaces.iter().flatten().any(|interface| interface.kind == InterfaceKind::Ethernet);
        let uses_dhcp = port.kind == InterfaceKind::Infiniband || no_ethernet;
        let is_name_taken = self.links.iter().any(|link| link.name.as_str() == port.kernel_name());
        let name = if is_name_taken { temporary_name(port) } else { port.kernel_name().to_owned() };
        DesiredInterface {
            name,
            up: uses_dhcp || self.config.fabric.candidates.contains(&port.index),
            dhcp: uses_dhcp,
            ..DesiredInterface::default()
        }
    }
}

/// Returns a temporary name for a port whose own name is assigned to another link.
pub(crate) fn temporary_name(port: &Interface) -> String {
    // A link in the config cannot begin with an underscore.
    format!("_port{}", port.index)
}

fn matches_hardware_address(link: &Link, port: &Interface) -> bool {
    link.mac.is_some_and(|mac| port.kind == InterfaceKind::Ethernet && mac.0 == port.hardware_address())
        || link.guid.is_some_and(|guid| port.guid() == Some(guid))
}

fn match_interface<'a>(link: &Link, links: &[Link], state: &'a State) -> Option<&'a Interface> {
    let find_named = |name: &LinkName, kind| {
        state.interfaces.iter().find(|interface| interface.name == name.as_str() && interface.kind == kind)
    };
    let mut ports = state.interfaces.iter().filter(|interface| interface.is_port());
    if link.bond.is_some() {
        find_named(&link.name, InterfaceKind::Bond { lacp: true })
    } else if let Some(vlan) = &link.vlan {
        let parent = links.iter().find(|other| other.name == vlan.parent && other.vlan.is_none())?;
        find_named(
            &link.name,
            InterfaceKind::Vlan { parent: match_interface(parent, links, state)?.index, id: vlan.id },
        )
    } else if link.mac.is_some() || link.guid.is_some() {
        ports.find(|port| matches_hardware_address(link, port))
    } else {
        ports.find(|port| {
            port.kernel_name() == link.name.as_str() && !links.iter().any(|other| matches_hardware_address(other, port))
        })
    }
}
