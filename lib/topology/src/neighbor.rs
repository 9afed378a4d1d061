//! Finds out which interfaces share a network with an address, by IPv6 neighbor discovery (RFC 4861).
//!
//! Two InfiniBand fabrics usually have the same subnet prefix, so only a reply can tell them apart.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, setsockopt, socket, sockopt};

const NEIGHBOR_SOLICITATION: u8 = 135;
const NEIGHBOR_ADVERTISEMENT: u8 = 136;
const SOURCE_LINK_LAYER_ADDRESS: u8 = 1;
/// The first packet to a multicast group can be lost while IPoIB joins the group.
const ATTEMPT_COUNT: u32 = 3;
const REPLY_TIMEOUT: Duration = Duration::from_millis(100);

/// Returns each IP address of this machine with the name of its interface.
pub fn list_interface_addresses() -> Vec<(String, IpAddr)> {
    let to_name_and_ip = |entry: nix::ifaddrs::InterfaceAddress| {
        let address = entry.address?;
        let ipv4 = address.as_sockaddr_in().map(|socket_address| socket_address.ip().into());
        let ip = ipv4.or(address.as_sockaddr_in6().map(|socket_address| socket_address.ip().into()))?;
        // An IPv4 address may have a label, such as eth0:1.
        Some((entry.interface_name.split(':').next()?.to_owned(), ip))
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(to_name_and_ip).collect()
}

/// Returns whether any of `targets` answers on the interface `interface_name`. Needs `CAP_NET_RAW`, and blocks for up
/// to 300 ms.
pub fn has_neighbor(interface_name: &str, targets: &[Ipv6Addr]) -> io::Result<bool> {
    let raw = socket(AddressFamily::Inet6, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::IcmpV6)?;
    setsockopt(&raw, sockopt::BindToDevice, &interface_name.into())?;
    // A receiver discards a solicitation with any other hop limit.
    setsockopt(&raw, sockopt::Ipv6MulticastHops, &255)?;
    // This type only provides `send_to` and timeouts. The kernel computes the checksum.
    let socket = UdpSocket::from(raw);
    socket.set_multicast_loop_v6(false)?;
    // Linux ignores a multicast solicitation without this option, unless the sender is in its neighbor table.
    let option = encode_source_option(&fs::read_to_string(format!("/sys/class/net/{interface_name}/address"))?);
    for _ in 0..ATTEMPT_COUNT {
        for target in targets {
            let group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | target.to_bits() & 0xff_ffff;
            let solicitation = [&[NEIGHBOR_SOLICITATION, 0, 0, 0, 0, 0, 0, 0], &target.octets()[..], &option].concat();
            socket.send_to(&solicitation, SocketAddr::from(SocketAddrV6::new(group.into(), 0, 0, 0)))?;
        }
        if wait_for_advertisement(&socket, targets)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Encodes `link_layer_address`, as sysfs prints it, in units of 8 bytes. IPoIB's padding precedes it (RFC 4391).
fn encode_source_option(link_layer_address: &str) -> Vec<u8> {
    let bytes: Vec<_> = link_layer_address.trim().split(':').flat_map(|byte| u8::from_str_radix(byte, 16)).collect();
    let option_length = (2 + bytes.len()).next_multiple_of(8);
    let mut option = vec![SOURCE_LINK_LAYER_ADDRESS, u8::try_from(option_length / 8).unwrap_or(u8::MAX)];
    option.resize(option_length - bytes.len(), 0);
    option.extend(bytes);
    option
}

fn wait_for_advertisement(socket: &UdpSocket, targets: &[Ipv6Addr]) -> io::Result<bool> {
    let (deadline, mut packet) = (Instant::now() + REPLY_TIMEOUT, [0; 24]);
    while let Some(remaining) = deadline.checked_duration_since(Instant::now()).filter(|time| !time.is_zero()) {
        socket.set_read_timeout(Some(remaining))?;
        let is_complete = socket.recv(&mut packet).is_ok_and(|len| len == packet.len());
        let [kind, _, _, _, _, _, _, _, target @ ..] = packet;
        if is_complete && kind == NEIGHBOR_ADVERTISEMENT && targets.contains(&target.into()) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use outboard_test_support::{run_expecting_success, run_in_namespaces, wait_until};

    use super::*;

    #[test]
    fn ipoib_source_option_has_leading_padding() {
        assert_eq!(encode_source_option(&["ab"; 20].join(":")), [&[1, 3, 0, 0][..], &[0xab; 20]].concat());
    }

    #[test]
    fn only_interface_on_same_network_gets_reply() {
        run_in_namespaces(|| {
            let script = "mount -t sysfs sysfs /sys
                ip link add name p1 type veth peer name p2; ip link add name q1 type veth peer name q2; n=0
                for name in p1 p2 q1 q2; do
                    n=$((n + 1)); ip link set $name up; ip address add fe80::$n/64 dev $name nodad
                done
                ip address add 2001:db8::1/64 dev p2 nodad";
            run_expecting_success(Command::new("sh").args(["-ec", script]));
            let targets = ["2001:db8::9".parse().unwrap(), "2001:db8::1".parse().unwrap()];
            wait_until("a reply on the same network", || has_neighbor("p1", &targets).unwrap_or(false));
            assert!(!has_neighbor("p1", &targets[..1]).unwrap());
            wait_until("no reply on the other network", || has_neighbor("q1", &targets).is_ok_and(|found| !found));
        });
    }
}
