//! Keeps guests behind QEMU's NAT from reaching the host's loopback addresses.
//!
//! QEMU forwards a guest's connections through sockets of its own, maps the NAT gateway address to loopback, and has no
//! option to disable that. Each QEMU runs under a UID from a reserved range, so policy routing rules can reject its
//! loopback traffic without a firewall.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use rtnetlink::packet_route::route::RouteHeader;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange, RuleUidRange};
use rtnetlink::packet_route::{AddressFamily, IpProtocol};
use rtnetlink::{Handle, IpVersion};

use crate::util::connect_netlink;

const ALLOW_PRIORITY: u32 = 10;
const PROHIBIT_PRIORITY: u32 = 20;
/// The kernel's rule for the local table has priority 0, where no rule can precede it, so it is moved here.
const LOCAL_TABLE_PRIORITY: u32 = 30;
const LOCAL_TABLE: u8 = 255;

/// Prohibits traffic from sockets of `uids` to loopback, except for IPv4 TCP connections to `allowed_port`. Idempotent.
pub async fn isolate_loopback(uids: RangeInclusive<u32>, allowed_port: Option<u16>) -> Result<()> {
    let netlink = connect_netlink()?;
    let uid_range = RuleAttribute::UidRange(RuleUidRange { start: *uids.start(), end: *uids.end() });
    let apply = async {
        for (loopback, prefix_length) in [(Ipv4Addr::new(127, 0, 0, 0).into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)] {
            let mut prohibit = build_rule(loopback, prefix_length, PROHIBIT_PRIORITY, RuleAction::Prohibit);
            prohibit.attributes.push(uid_range.clone());
            add_rule(&netlink, prohibit).await?;
            // The new rule is added before the old one is deleted, so that local traffic is never interrupted.
            add_rule(&netlink, build_rule(loopback, 0, LOCAL_TABLE_PRIORITY, RuleAction::ToTable)).await?;
            delete_rule(&netlink, build_rule(loopback, 0, 0, RuleAction::ToTable)).await?;
        }
        let ports =
            allowed_port.map(|port| RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: port }));
        let mut obsolete: Vec<RuleMessage> = netlink.rule().get(IpVersion::V4).execute().try_collect().await?;
        obsolete.retain(|rule| {
            rule.attributes.contains(&RuleAttribute::Priority(ALLOW_PRIORITY))
                && !ports.as_ref().is_some_and(|ports| rule.attributes.contains(ports))
        });
        for rule in obsolete {
            delete_rule(&netlink, rule).await?;
        }
        let Some(ports) = ports else { return Ok(()) };
        let mut allow = build_rule(Ipv4Addr::LOCALHOST.into(), 32, ALLOW_PRIORITY, RuleAction::ToTable);
        allow.attributes.extend([uid_range, RuleAttribute::IpProtocol(IpProtocol::Tcp), ports]);
        add_rule(&netlink, allow).await
    };
    apply.await.context("cannot add the routing rules that keep NAT guests from the host's loopback")
}

/// Builds a rule for the family of `destination`. A `prefix_length` of 0 matches every destination.
fn build_rule(destination: IpAddr, prefix_length: u8, priority: u32, action: RuleAction) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = if destination.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    rule.header.table = if action == RuleAction::ToTable { LOCAL_TABLE } else { RouteHeader::RT_TABLE_UNSPEC };
    (rule.header.action, rule.header.dst_len) = (action, prefix_length);
    rule.attributes.push(RuleAttribute::Priority(priority));
    rule.attributes.extend((prefix_length > 0).then_some(RuleAttribute::Destination(destination)));
    rule
}

async fn add_rule(netlink: &Handle, rule: RuleMessage) -> Result<(), rtnetlink::Error> {
    let mut request = netlink.rule().add();
    *request.message_mut() = rule;
    ignore_error(request.execute().await, ErrorKind::AlreadyExists)
}

async fn delete_rule(netlink: &Handle, rule: RuleMessage) -> Result<(), rtnetlink::Error> {
    ignore_error(netlink.rule().del(rule).execute().await, ErrorKind::NotFound)
}

/// Also ignores an unsupported address family: a kernel with IPv6 disabled has no IPv6 loopback to protect.
fn ignore_error(result: Result<(), rtnetlink::Error>, kind: ErrorKind) -> Result<(), rtnetlink::Error> {
    match result {
        Err(rtnetlink::Error::NetlinkError(message))
            if message.to_io().kind() == kind || message.to_io().raw_os_error() == Some(nix::libc::EAFNOSUPPORT) =>
        {
            Ok(())
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpStream, UdpSocket};
    use std::time::Duration;

    use outboard_test_support::run_in_namespaces;

    use super::*;

    fn is_prohibited(address: &str) -> bool {
        let result = TcpStream::connect_timeout(&address.parse().unwrap(), Duration::from_millis(50));
        result.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    }

    #[test]
    fn only_the_allowed_port_is_reachable() {
        run_in_namespaces(check_reachable_ports);
    }

    /// Needs a private network namespace, where the only mapped UID is 0.
    #[tokio::main(flavor = "current_thread")]
    async fn check_reachable_ports() {
        let netlink = connect_netlink().unwrap();
        netlink.link().set(rtnetlink::LinkUnspec::new_with_index(1).up().build()).execute().await.unwrap();
        netlink.address().add(1, Ipv4Addr::new(192, 0, 2, 1).into(), 32).execute().await.unwrap();
        let addresses = ["127.0.0.1:80", "127.9.9.9:80", "0.0.0.0:80", "[::1]:80", "127.0.0.1:7000", "127.0.0.1:7470"];
        assert_eq!(addresses.map(is_prohibited), [false; 6]);

        for port in [7000, 7470, 7470] {
            isolate_loopback(0..=0, Some(port)).await.unwrap();
        }
        assert_eq!(addresses.map(is_prohibited), [true, true, true, true, true, false]);
        let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
        assert_eq!(socket.send_to(b"x", "127.0.0.1:7470").unwrap_err().kind(), ErrorKind::PermissionDenied);
        socket.send_to(b"x", socket.local_addr().unwrap()).unwrap();
        assert_eq!(socket.recv(&mut [0; 8]).unwrap(), 1, "other local addresses must still work");
    }
}
