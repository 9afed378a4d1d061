//! Lists the local ports that a connection can use, each with its address and partitions.

use std::{
    fs,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use outboard_protocol::rdma::{Partition, Port};
use outboard_verbs::{
    Device, DeviceList, GidEntry,
    sys::{ibv_port_state::IBV_PORT_ACTIVE, *},
};

use super::error::RdmaUnavailable;

/// Returns this machine's ports, in order of preference, for a connection whose TCP socket has `local_address`.
pub fn list_usable_ports(local_address: SocketAddr) -> Result<Vec<Port>, RdmaUnavailable> {
    let devices = DeviceList::load()?;
    let (mut active_ports, mut device_error) = (Vec::new(), None);
    for name in devices.names() {
        match devices.open(name).and_then(|device| query_active_ports(name, &device)) {
            Ok(ports) => active_ports.extend(ports),
            Err(error) => device_error = Some(error),
        }
    }
    select_ports(&active_ports, local_address, IpoibInterface::find(local_address))
        .map_err(|error| device_error.map_or(error, Into::into))
}

/// The flag of `ibv_port_attr` for a port whose packets need a global route header. It is not in the bindings, because
/// `verbs_api.h` defines it as a macro.
const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// An active port, as its adapter reports it.
#[derive(Clone)]
struct ActivePort {
    device: String,
    number: u8,
    attributes: ibv_port_attr,
    gids: Vec<GidEntry>,
    partitions: Vec<Partition>,
}

fn query_active_ports(device_name: &str, device: &Device) -> Result<Vec<ActivePort>, outboard_verbs::Error> {
    let mut ports = Vec::new();
    // The GID table is sorted by port.
    for gids in device.query_gids()?.chunk_by(|first, second| first.port_num == second.port_num) {
        let Ok(number) = u8::try_from(gids[0].port_num) else { continue };
        let attributes = device.query_port(number)?;
        if attributes.state == IBV_PORT_ACTIVE {
            let partitions = (0..attributes.pkey_tbl_len)
                .filter_map(|index| Some(Partition { index, key: device.query_partition_key(number, index)? }))
                .filter(|partition| partition.key & !Partition::FULL_MEMBER_BIT != 0)
                .collect();
            ports.push(ActivePort { device: device_name.into(), number, attributes, gids: gids.to_vec(), partitions });
        }
    }
    Ok(ports)
}

/// The port and partition that an IPoIB interface runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct IpoibInterface {
    port_guid: [u8; 8],
    partition_key: u16,
}

impl IpoibInterface {
    /// Returns the interface that has `address`, if it is an IPoIB interface.
    fn find(address: SocketAddr) -> Option<Self> {
        let has_address = |interface: &InterfaceAddress| match (address.ip().to_canonical(), &interface.address) {
            (IpAddr::V4(ip), Some(assigned)) => assigned.as_sockaddr_in().is_some_and(|assigned| assigned.ip() == ip),
            (IpAddr::V6(ip), Some(assigned)) => assigned
                .as_sockaddr_in6()
                .is_some_and(|assigned| assigned.ip() == ip && assigned.scope_id() == get_scope_id(address)),
            (_, None) => false,
        };
        let name = getifaddrs().ok()?.find(has_address)?.interface_name;
        let read_attribute = |attribute| fs::read_to_string(format!("/sys/class/net/{name}/{attribute}")).ok();
        Self::parse(&read_attribute("address")?, &read_attribute("pkey")?)
    }

    /// An IPoIB hardware address has 20 bytes, of which the last 8 are the port GUID.
    fn parse(hardware_address: &str, partition_key: &str) -> Option<Self> {
        let bytes: Vec<_> =
            hardware_address.trim().split(':').map_while(|byte| u8::from_str_radix(byte, 16).ok()).collect();
        let partition_key = u16::from_str_radix(partition_key.trim().strip_prefix("0x")?, 16).ok()?;
        Some(Self { port_guid: bytes.get(12..)?.try_into().ok()?, partition_key })
    }
}

fn get_gid_address(entry: &GidEntry) -> Ipv6Addr {
    Ipv6Addr::from_bits(u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id()))
}

fn get_scope_id(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

/// Returns the ports that a connection from `address` can use. Ports that have `address` come first.
fn select_ports(
    active_ports: &[ActivePort],
    address: SocketAddr,
    ipoib: Option<IpoibInterface>,
) -> Result<Vec<Port>, RdmaUnavailable> {
    if active_ports.is_empty() {
        return Err(RdmaUnavailable::PortsDown);
    }
    let mut ports: Vec<_> = active_ports.iter().filter_map(|port| describe_port(port, address, ipoib)).collect();
    if ports.is_empty() {
        return Err(RdmaUnavailable::AddressNotOnFabric(address.ip().to_canonical()));
    }
    ports.sort_by_key(|&(_, has_address)| !has_address);
    Ok(ports.into_iter().map(|(port, _)| port).collect())
}

/// Chooses the GID and partition order of `port`. Also returns whether the port has `address`.
fn describe_port(port: &ActivePort, address: SocketAddr, ipoib: Option<IpoibInterface>) -> Option<(Port, bool)> {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let is_infiniband = u32::from(port.attributes.link_layer) != IBV_LINK_LAYER_ETHERNET;
    let matching_gid = port.gids.iter().find(|entry| {
        if is_infiniband {
            return ipoib.is_some_and(|ipoib| entry.gid.interface_id().to_be_bytes() == ipoib.port_guid);
        }
        // On RoCE, only the address in use is known to reach the peer, and only version 2 is routable.
        entry.gid_type == IBV_GID_TYPE_ROCE_V2
            && get_gid_address(entry) == ip
            && [0, entry.ndev_ifindex].contains(&get_scope_id(address))
    });
    let entry = matching_gid.or(port.gids.first().filter(|_| is_infiniband))?;
    let mut partitions = if is_infiniband { port.partitions.clone() } else { vec![Partition::DEFAULT] };
    // Prefer the IPoIB interface's partition, then one that the operator created, then the default one.
    partitions.sort_by_key(|Partition { key, .. }| {
        let full_key = key | Partition::FULL_MEMBER_BIT;
        let is_ipoib_partition =
            matching_gid.and(ipoib).is_some_and(|ipoib| ipoib.partition_key | Partition::FULL_MEMBER_BIT == full_key);
        (!is_ipoib_partition, full_key == Partition::DEFAULT.key, key & Partition::FULL_MEMBER_BIT == 0)
    });
    let description = Port {
        device: port.device.clone(),
        number: port.number,
        lid: is_infiniband.then_some(port.attributes.lid),
        gid: get_gid_address(entry),
        gid_index: entry.gid_index.try_into().ok()?,
        needs_global_route: !is_infiniband || port.attributes.flags & IBV_QPF_GRH_REQUIRED != 0 || entry.gid_index != 0,
        mtu: port.attributes.active_mtu,
        partitions,
    };
    Some((description, matching_gid.is_some()))
}

#[cfg(test)]
mod tests {
    use outboard_verbs::Path;

    use super::*;
    use crate::{
        rdma::route::{choose_route, get_device_and_path},
        side::Side,
    };

    /// Each entry of `gids` is an address, a GID type and an interface index.
    fn make_port(device: &str, link_layer: u32, gids: &[(&str, u32, u32)], partition_keys: &[u16]) -> ActivePort {
        let make_gid = |(gid_index, &(gid, gid_type, ndev_ifindex)): (u32, &(&str, u32, u32))| GidEntry {
            gid: ibv_gid { raw: gid.parse::<Ipv6Addr>().unwrap().octets() }.into(),
            gid_index,
            port_num: 1,
            gid_type,
            ndev_ifindex,
        };
        ActivePort {
            device: device.into(),
            number: 1,
            attributes: ibv_port_attr {
                link_layer: link_layer.try_into().unwrap(),
                lid: 7,
                active_mtu: IBV_MTU_4096,
                ..Default::default()
            },
            gids: (0..).zip(gids).map(make_gid).collect(),
            partitions: (0..).zip(partition_keys).map(|(index, &key)| Partition { index, key }).collect(),
        }
    }

    fn make_infiniband_port(device: &str, gid: &str, partition_keys: &[u16]) -> ActivePort {
        make_port(device, IBV_LINK_LAYER_INFINIBAND, &[(gid, IBV_GID_TYPE_IB, 0)], partition_keys)
    }

    fn select_for_address(ports: &[ActivePort], address: &str) -> Result<Vec<Port>, RdmaUnavailable> {
        select_ports(ports, address.parse().unwrap(), None)
    }

    #[test]
    fn roce_uses_v2_gid_of_local_address() {
        let (v1, v2) = (IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2);
        let gids = [
            ("fe80::1", v1, 4),
            ("fe80::1", v2, 4),
            ("::ffff:10.0.0.1", v1, 4),
            ("::ffff:10.0.0.1", v2, 4),
            ("fe80::1", v2, 9),
        ];
        let active = [make_port("mlx5_0", IBV_LINK_LAYER_ETHERNET, &gids, &[0xffff])];
        for (address, expected_index) in
            [("10.0.0.1:1", 3), ("[::ffff:10.0.0.1]:1", 3), ("[fe80::1%4]:1", 1), ("[fe80::1%9]:1", 4)]
        {
            let [port] = &select_for_address(&active, address).unwrap()[..] else { panic!("expected one port") };
            assert_eq!((port.gid_index, port.lid, port.needs_global_route), (expected_index, None, true));
        }
        assert!(matches!(select_for_address(&active, "192.168.0.1:1"), Err(RdmaUnavailable::AddressNotOnFabric(_))));
        assert!(matches!(select_for_address(&[], "10.0.0.1:1"), Err(RdmaUnavailable::PortsDown)));
    }

    #[test]
    fn infiniband_prefers_ipoib_port() {
        let ipoib = IpoibInterface::parse("00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:bc:de\n", "0x8020\n");
        assert_eq!(IpoibInterface::parse("02:00:00:00:00:01\n", "0x8020\n"), None);
        let keys = [0xffff, 0x8010, 0x0020];
        let active = [
            make_infiniband_port("mlx5_0", "fe80::1", &keys),
            make_infiniband_port("mlx5_1", "fe80::2:c903:a:bcde", &keys),
        ];
        let get_first_choice = |ipoib| {
            let port = select_ports(&active, "10.0.0.1:1".parse().unwrap(), ipoib).unwrap().remove(0);
            (port.device, port.partitions[0].index)
        };
        assert_eq!(get_first_choice(ipoib), ("mlx5_1".into(), 2));
        assert_eq!(get_first_choice(None), ("mlx5_0".into(), 1));
    }

    #[test]
    fn virtual_function_gets_global_route() {
        let mut function = make_infiniband_port("mlx5_0", "fe80::a", &[0x7fff, 0x0010]);
        (function.attributes.flags, function.attributes.active_mtu) = (IBV_QPF_GRH_REQUIRED, 4);
        let client = select_for_address(&[function], "10.0.0.1:1").unwrap();
        let server_ports = [
            make_infiniband_port("other", "fec0::b", &[0x8010]),
            make_infiniband_port("mlx5_2", "fe80::b", &[0x7fff, 0x8030, 0x8010]),
        ];
        let server = select_for_address(&server_ports, "10.0.0.2:1").unwrap();
        let route = choose_route(&client, &server).unwrap();
        let make_path = |partition_index, peer_gid: &str| Path {
            port: 1,
            partition_index,
            mtu: 4,
            peer_lid: 7,
            global_route: Some((0, peer_gid.parse::<Ipv6Addr>().unwrap().octets())),
            traffic_class: 0,
            service_level: 0,
            ack_timeout_exponent: 18,
        };
        assert_eq!(get_device_and_path(&route, Side::Client), ("mlx5_0", make_path(1, "fe80::b")));
        assert_eq!(get_device_and_path(&route, Side::Worker), ("mlx5_2", make_path(2, "fe80::a")));
        assert_eq!(get_device_and_path(&choose_route(&server, &server).unwrap(), Side::Client).1.global_route, None);
    }

    #[test]
    fn roce_path_has_route_marks_and_short_timeout() {
        for (device, expected_exponent) in [("mlx5_0", 16), ("rxe0", 18)] {
            let port = make_port(device, IBV_LINK_LAYER_ETHERNET, &[("fd00::1", IBV_GID_TYPE_ROCE_V2, 2)], &[]);
            let ports = select_for_address(&[port], "[fd00::1]:1").unwrap();
            let mut route = choose_route(&ports, &ports).unwrap();
            (route.quality_of_service.traffic_class, route.quality_of_service.service_level) = (106, 3);
            for (_, path) in [Side::Client, Side::Worker].map(|side| get_device_and_path(&route, side)) {
                assert_eq!((path.traffic_class, path.service_level), (106, 3));
                assert_eq!(path.ack_timeout_exponent, expected_exponent);
            }
        }
    }

    #[test]
    fn incompatible_ports_have_no_route() {
        let limited =
            select_for_address(&[make_infiniband_port("mlx5_0", "fe80::a", &[0x7fff])], "10.0.0.1:1").unwrap();
        let error = choose_route(&limited, &limited).unwrap_err().to_string();
        assert!(error.contains("mlx5_0 port 1 (InfiniBand, fe80::a, partitions 0x7fff)"), "{error}");
        let roce = make_port("rxe0", IBV_LINK_LAYER_ETHERNET, &[("fe80::b", IBV_GID_TYPE_ROCE_V2, 2)], &[]);
        assert!(choose_route(&limited, &select_for_address(&[roce], "[fe80::b%2]:1").unwrap()).is_err());
    }
}
