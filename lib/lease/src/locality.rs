//! Detects the server addresses that refer to this machine.

use std::net::{IpAddr, SocketAddr};

use nix::sys::socket::SockaddrStorage;

/// Returns, for each of `addresses`, whether it is local. Host names are compared as text, because a DNS lookup for
/// every server would take longer than the lease request.
pub(crate) fn mark_local_addresses(addresses: &[String]) -> Vec<bool> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let local_ips: Vec<IpAddr> = interfaces.filter_map(|interface| to_ip_address(interface.address?)).collect();
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    let is_local = |address: &String| match address.parse::<SocketAddr>() {
        Ok(address) => address.ip().is_loopback() || local_ips.contains(&address.ip()),
        Err(_) => address.rsplit_once(':').is_some_and(|(host, _)| host == "localhost" || hostname == host),
    };
    addresses.iter().map(is_local).collect()
}

fn to_ip_address(address: SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|ipv4| ipv4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
}
