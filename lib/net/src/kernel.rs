//! Reads and changes the network state through rtnetlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{
    BondMode, BondXmitHashPolicy, InfoBond, InfoData, InfoKind, InfoVlan, LinkAttribute, LinkFlags, LinkInfo,
    LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::{AddressMessageBuilder, Handle, LinkBond, LinkUnspec, LinkVlan, MulticastGroup};
use tokio::sync::Notify;

use crate::error::Error;
use crate::plan::Step;
use crate::state::{Interface, InterfaceKind, Route, State};

/// The alias of a renamed port is this prefix followed by the port's original name.
const ALIAS_PREFIX: &str = "renamed from ";

pub(crate) struct Kernel(Handle);

impl Kernel {
    /// Opens the netlink sockets. Notifies `changed` whenever a link or an address is added, removed or changed.
    pub fn connect(changed: Arc<Notify>) -> Result<Self, Error> {
        let (requests, handle, _) = rtnetlink::new_connection().map_err(Error::Open)?;
        // Events have their own socket, so that a flood of them cannot push a reply out of the buffer.
        let (listener, keep_open, mut events) = rtnetlink::new_multicast_connection(&[
            MulticastGroup::Link,
            MulticastGroup::Ipv4Ifaddr,
            MulticastGroup::Ipv6Ifaddr,
        ])
        .map_err(Error::Open)?;
        tokio::spawn(requests);
        tokio::spawn(listener);
        tokio::spawn(async move {
            let _keep_open = keep_open;
            while events.next().await.is_some() {
                changed.notify_one();
            }
        });
        Ok(Self(handle))
    }

    pub async fn observe(&self) -> Result<State, rtnetlink::Error> {
        let mut interfaces: Vec<_> = self.0.link().get().execute().map_ok(parse_interface).try_collect().await?;
        for message in self.0.address().get().execute().try_collect::<Vec<_>>().await? {
            let owner = interfaces.iter_mut().find(|interface| interface.index == message.header.index);
            if let Some((owner, address)) = owner.zip(parse_address(&message)) {
                let is_automatic = matches!(address.addr(), IpAddr::V6(ip)
                    if ip.is_unicast_link_local() || !message.header.flags.contains(AddressHeaderFlags::Permanent));
                if is_automatic { &mut owner.automatic_addresses } else { &mut owner.addresses }.push(address);
            }
        }
        let routes: Vec<_> = self.0.route().get(RouteMessage::default()).execute().try_collect().await?;
        Ok(State { interfaces, routes: routes.iter().filter_map(parse_managed_route).collect() })
    }

    pub async fn apply(&self, step: &Step) -> io::Result<()> {
        let (links, link) = (self.0.link(), LinkUnspec::new_with_index);
        let result = match *step {
            Step::CreateBond { ref name } => {
                // Hashing on ports as well lets one client's several streams use every member.
                let bond = LinkBond::new(name).mode(BondMode::Ieee8023Ad).xmit_hash_policy(BondXmitHashPolicy::Layer34);
                links.add(bond.miimon(100).build()).execute().await
            }
            Step::CreateVlan { ref name, parent, id } => {
                links.add(LinkVlan::new(name, parent, id).build()).execute().await
            }
            Step::Delete(index) => links.del(index).execute().await,
            // Since Linux 6.2 a port need not be down for this.
            Step::Rename { port, ref name, ref original } => {
                links.set(link(port).name(name).alias(format!("{ALIAS_PREFIX}{original}")).build()).execute().await
            }
            Step::SetBond(port, bond) => links.set(link(port).controller(bond.unwrap_or(0)).build()).execute().await,
            Step::SetMtu(index, mtu) => links.set(link(index).mtu(mtu).build()).execute().await,
            Step::SetUp(index, true) => links.set(link(index).up().build()).execute().await,
            Step::SetUp(index, false) => links.set(link(index).down().build()).execute().await,
            Step::AddAddress(index, net) => self.0.address().add(index, net.addr(), net.prefix_len()).execute().await,
            Step::RemoveAddress(index, net) => self.0.address().del(build_address_message(index, net)).execute().await,
            Step::AddRoute(route) => self.0.route().add(build_route_message(route)).execute().await,
            Step::RemoveRoute(route) => self.0.route().del(build_route_message(route)).execute().await,
        };
        result.map_err(|error| match error {
            rtnetlink::Error::NetlinkError(message) => message.to_io(),
            other => io::Error::other(other),
        })
    }
}

fn parse_interface(message: LinkMessage) -> Interface {
    let mut interface = Interface {
        index: message.header.index,
        up: message.header.flags.contains(LinkFlags::Up),
        carrier: message.header.flags.contains(LinkFlags::LowerUp),
        ..Interface::default()
    };
    let (mut parent, mut infos) = (None, Vec::new());
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::IfAlias(alias) => interface.original_name = alias.strip_prefix(ALIAS_PREFIX).map(Into::into),
            LinkAttribute::Address(address) => interface.address = address,
            LinkAttribute::PermAddress(address) => interface.permanent_address = Some(address),
            LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
            LinkAttribute::Controller(index) => interface.controller = Some(index),
            LinkAttribute::Link(index) => parent = Some(index).filter(|&index| index != interface.index),
            LinkAttribute::LinkInfo(list) => infos = list,
            _ => {}
        }
    }
    let driver = infos.iter().find_map(|info| if let LinkInfo::Kind(kind) = info { Some(kind) } else { None });
    let vlan_id = infos.iter().find_map(|info| match info {
        LinkInfo::Data(InfoData::Vlan(data)) => {
            data.iter().find_map(|item| if let InfoVlan::Id(id) = item { Some(*id) } else { None })
        }
        _ => None,
    });
    let lacp = infos.iter().any(|info| {
        matches!(info, LinkInfo::Data(InfoData::Bond(data)) if data.contains(&InfoBond::Mode(BondMode::Ieee8023Ad)))
    });
    interface.kind = match (message.header.link_layer_type, driver, parent.zip(vlan_id)) {
        (LinkLayerType::Loopback, ..) => InterfaceKind::Loopback,
        (_, Some(InfoKind::Bond), _) => InterfaceKind::Bond { lacp },
        (_, _, Some((parent, id))) => InterfaceKind::Vlan { parent, id },
        (LinkLayerType::Ether, None | Some(InfoKind::Veth), _) => InterfaceKind::Ethernet,
        // An InfiniBand link with a parent is a partition's child interface.
        (LinkLayerType::Infiniband, ..) if parent.is_none() => InterfaceKind::Infiniband,
        _ => InterfaceKind::Other,
    };
    interface
}

fn parse_address(message: &AddressMessage) -> Option<IpNet> {
    // If both are present, `Local` comes second, and `Address` may be the peer's address.
    let ip = message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Local(ip) | AddressAttribute::Address(ip) => Some(*ip),
        _ => None,
    });
    IpNet::new(ip?, message.header.prefix_len).ok()
}

fn build_address_message(index: u32, net: IpNet) -> AddressMessage {
    match net.addr() {
        IpAddr::V4(ip) => AddressMessageBuilder::<Ipv4Addr>::new().index(index).address(ip, net.prefix_len()).build(),
        IpAddr::V6(ip) => AddressMessageBuilder::<Ipv6Addr>::new().index(index).address(ip, net.prefix_len()).build(),
    }
}

fn parse_managed_route(message: &RouteMessage) -> Option<Route> {
    let header = &message.header;
    if header.protocol != RouteProtocol::Static || header.table != RouteHeader::RT_TABLE_MAIN {
        return None;
    }
    let ip = |address: &RouteAddress| match *address {
        RouteAddress::Inet(ip) => Some(IpAddr::V4(ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::V6(ip)),
        _ => None,
    };
    let mut to = match header.address_family {
        AddressFamily::Inet => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
        AddressFamily::Inet6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        _ => return None,
    };
    let (mut via, mut interface, mut metric) = (None, None, 0);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => to = ip(address)?,
            RouteAttribute::Gateway(address) => via = ip(address),
            RouteAttribute::Oif(index) => interface = Some(*index),
            RouteAttribute::Priority(priority) => metric = *priority,
            _ => {}
        }
    }
    Some(Route { to: IpNet::new(to, header.destination_prefix_length).ok()?, via, interface: interface?, metric })
}

fn build_route_message(route: Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: if route.to.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 },
        destination_prefix_length: route.to.prefix_len(),
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Static,
        scope: if route.via.is_some() { RouteScope::Universe } else { RouteScope::Link },
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    message.attributes = vec![
        RouteAttribute::Destination(route.to.addr().into()),
        RouteAttribute::Oif(route.interface),
        RouteAttribute::Priority(route.metric),
    ];
    message.attributes.extend(route.via.map(|via| RouteAttribute::Gateway(via.into())));
    message
}
