//! The rules for a node's links.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use outboard_types::{Cidr, LinkName};

use super::checker::Checker;
use crate::network::Link;
use crate::schema::Node;

/// Below this MTU the kernel disables IPv6, including the link-local address.
const MIN_MTU: u32 = 1280;

/// A node's links, indexed by name.
struct LinkIndex<'a> {
    node: &'a Node,
    links: HashMap<&'a LinkName, &'a Link>,
    bonds_by_member: HashMap<&'a LinkName, &'a Link>,
    vlan_parents: HashSet<&'a LinkName>,
}

impl<'a> LinkIndex<'a> {
    fn new(node: &'a Node) -> Self {
        // Reversed, so that the first of two links with the same name wins.
        let links = || node.links.iter().rev();
        Self {
            node,
            links: links().map(|link| (&link.name, link)).collect(),
            bonds_by_member: links()
                .flat_map(|bond| bond.bond_members().iter().map(move |name| (name, bond)))
                .collect(),
            vlan_parents: links().filter_map(|link| Some(&link.vlan.as_ref()?.parent)).collect(),
        }
    }
}

pub(super) fn validate_links(checker: &mut Checker, node_path: &str, node: &Node) {
    let links = LinkIndex::new(node);
    for (index, link) in node.links.iter().enumerate() {
        let path = format!("{node_path}.link.{index}");
        validate_selector(checker, &path, link, node);
        validate_bond(checker, &path, link, &links);
        validate_vlan(checker, &path, link, &links);
        validate_addresses(checker, &path, link, node);
        validate_routes(checker, &path, link, &links);
        if let Some(mtu) = link.mtu {
            checker.check_range(&format!("{path}.mtu"), mtu, MIN_MTU..=65520);
        }
    }
}

/// Whether `cidr` can be assigned to an interface.
pub(super) fn is_host_address(Cidr(network): Cidr) -> bool {
    let ip = network.addr();
    let is_reserved =
        matches!(network, IpNet::V4(v4) if v4.prefix_len() < 31 && (ip == v4.network() || ip == v4.broadcast()));
    !(is_reserved || ip.is_unspecified() || ip.is_multicast() || ip.is_loopback())
}

fn validate_selector(checker: &mut Checker, path: &str, link: &Link, node: &Node) {
    checker.check_unique(&format!("{path}.name"), format!("the link {} of {}", link.name, node.name));
    if link.name.as_str() == "lo" {
        checker.report(&format!("{path}.name"), "the loopback interface is configured already; use another name");
    }
    let selectors = [link.mac.is_some(), link.guid.is_some(), link.bond.is_some(), link.vlan.is_some()];
    if selectors.iter().filter(|&&is_set| is_set).count() > 1 {
        checker.report(path, "a link is one port, bond or VLAN; keep only one of mac, guid, bond and vlan");
    }
    let mac = link.mac.map(|mac| ("mac", format!("the MAC {mac}")));
    for (key, description) in mac.into_iter().chain(link.guid.map(|guid| ("guid", format!("the GUID {guid}")))) {
        checker.check_single_owner(&format!("{path}.{key}"), description.clone(), node);
        checker.check_unique(&format!("{path}.{key}"), format!("among the links of {}, {description}", node.name));
    }
}

fn validate_bond(checker: &mut Checker, path: &str, link: &Link, index: &LinkIndex<'_>) {
    let bond_path = format!("{path}.bond");
    if link.bond.as_ref().is_some_and(Vec::is_empty) {
        checker.report_missing(&bond_path, "the bond has no ports; list them, such as [\"eth0\", \"eth1\"]");
    }
    for member in link.bond_members() {
        checker.check_unique(&bond_path, format!("in the bonds of {}, {member}", index.node.name));
        let member_link = index.links.get(member);
        if member_link.is_some_and(|link| link.bond.is_some() || link.vlan.is_some() || link.guid.is_some()) {
            checker.report(&bond_path, format!("{member} is not an Ethernet port; list only those"));
        }
    }
    let has_addresses = !link.addresses.is_empty() || link.dhcp == Some(true) || link.gateway.is_some();
    if let Some(bond) = index.bonds_by_member.get(&link.name)
        && bond.name != link.name
        && (has_addresses || !link.routes.is_empty() || link.mtu.is_some())
    {
        let message = format!("{} is in a bond; move its addresses, routes and MTU to {}", link.name, bond.name);
        checker.report(path, message);
    }
}

fn validate_vlan(checker: &mut Checker, path: &str, link: &Link, index: &LinkIndex<'_>) {
    let Some(vlan) = &link.vlan else { return };
    checker.check_range(&format!("{path}.vlan.id"), vlan.id, 1..=4094);
    let description = format!("VLAN {} on {} of {}", vlan.id, vlan.parent, index.node.name);
    checker.check_unique(&format!("{path}.vlan"), description);
    let parent = index.links.get(&vlan.parent);
    let is_bond_member = index.bonds_by_member.contains_key(&vlan.parent);
    if is_bond_member || parent.is_some_and(|parent| parent.vlan.is_some() || parent.guid.is_some()) {
        let message = format!("{} cannot carry a VLAN; name a bond, or an Ethernet port outside one", vlan.parent);
        checker.report(&format!("{path}.vlan.parent"), message);
    }
    let parent_mtu = parent.and_then(|parent| parent.mtu).unwrap_or(1500);
    if link.mtu.is_some_and(|mtu| mtu > parent_mtu) {
        let message = format!("above the {parent_mtu} of {0}; raise the mtu of the link {0} too", vlan.parent);
        checker.report_missing(&format!("{path}.mtu"), message);
    }
}

fn validate_addresses(checker: &mut Checker, path: &str, link: &Link, node: &Node) {
    for (index, &cidr) in link.addresses.iter().enumerate() {
        let (path, ip) = (format!("{path}.addresses.{index}"), cidr.0.addr());
        if !is_host_address(cidr) {
            checker.report(&path, format!("{cidr} cannot be a port's address; pick a host address in the network"));
        }
        checker.check_single_owner(&path, format!("the address {ip}"), node);
        checker.check_unique(&path, format!("among the links of {}, the address {ip}", node.name));
    }
}

fn validate_routes(checker: &mut Checker, path: &str, link: &Link, index: &LinkIndex<'_>) {
    let next_hops = NextHopValidator::new(link, index);
    if let Some(gateway) = link.gateway {
        next_hops.validate(checker, &format!("{path}.gateway"), gateway);
    }
    for (route_index, route) in link.routes.iter().enumerate() {
        let (path, destination) = (format!("{path}.routes.{route_index}"), route.to.0);
        if destination.trunc() != destination {
            let message = format!("{destination} has host bits set; write \"{}\"", destination.trunc());
            checker.report(&format!("{path}.to"), message);
        }
        let suffix = route.metric.map_or_else(|| format!("on {}", link.name), |metric| format!("with metric {metric}"));
        checker.check_unique(&path, format!("the route of {} to {destination} {suffix}", index.node.name));
        match route.via {
            Some(via) if via.is_ipv4() != destination.addr().is_ipv4() => {
                let message = format!("{via} and {destination} mix IPv4 and IPv6; use one family");
                checker.report(&format!("{path}.via"), message);
            }
            Some(via) => next_hops.validate(checker, &format!("{path}.via"), via),
            None => {}
        }
    }
}

/// Checks that next hops are directly reachable on one link.
struct NextHopValidator<'a> {
    link: &'a Link,
    local_addresses: HashSet<IpAddr>,
    on_link_networks: HashSet<IpNet>,
    uses_dhcp: bool,
}

impl<'a> NextHopValidator<'a> {
    fn new(link: &'a Link, index: &LinkIndex<'_>) -> Self {
        let direct_routes = link.routes.iter().filter(|route| route.via.is_none()).map(|route| &route.to);
        let is_lower_link = index.vlan_parents.contains(&link.name) || index.bonds_by_member.contains_key(&link.name);
        Self {
            link,
            local_addresses: link.addresses.iter().map(|cidr| cidr.0.addr()).collect(),
            on_link_networks: link.addresses.iter().chain(direct_routes).map(|cidr| cidr.0.trunc()).collect(),
            uses_dhcp: link.resolve_dhcp(is_lower_link),
        }
    }

    fn validate(&self, checker: &mut Checker, path: &str, next_hop: IpAddr) {
        let mut enclosing_networks = std::iter::successors(Some(IpNet::from(next_hop)), IpNet::supernet);
        let is_reachable = enclosing_networks.any(|network| self.on_link_networks.contains(&network))
            || match next_hop {
                IpAddr::V4(_) => self.uses_dhcp,
                IpAddr::V6(next_hop) => next_hop.is_unicast_link_local(),
            };
        if self.local_addresses.contains(&next_hop) {
            checker.report(path, format!("{next_hop} is the node's own address; write the router's"));
        } else if !is_reachable {
            let link = &self.link.name;
            let message = format!("{next_hop} is in no network of {link}; correct it or the link's addresses");
            checker.report_missing(path, message);
        }
    }
}
