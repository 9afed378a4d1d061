//! DHCP leases.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use dhcproto::v4::{DhcpOption, Message};
use ipnet::Ipv4Net;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A lower bound that prevents a busy loop if a server grants very short leases.
const MIN_LEASE_SECONDS: u32 = 10;

/// Leases by interface index.
pub type Leases = BTreeMap<u32, Lease>;

/// `renew`, `rebind` and `expires` are values of [`uptime`], which is unaffected by changes to the wall clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub address: Ipv4Net,
    pub server: Ipv4Addr,
    /// Destinations, each with its next hop unless it is on the link.
    pub routes: Vec<(Ipv4Net, Option<Ipv4Addr>)>,
    pub dns: Vec<Ipv4Addr>,
    pub ntp: Vec<Ipv4Addr>,
    pub mtu: Option<u32>,
    pub renew: Duration,
    pub rebind: Duration,
    pub expires: Duration,
}

/// The time since boot.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}

impl Lease {
    /// Parses an offer, or the acknowledgement of a request sent at `sent_at`. Returns `None` if it holds no usable
    /// lease.
    pub(super) fn from_reply(reply: &Message, sent_at: Duration) -> Option<Self> {
        let ip = reply.yiaddr();
        if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || ip.is_broadcast() {
            return None;
        }
        let (mut server, mut seconds, mut renew, mut rebind) = (None, None, None, None);
        let (mut mask, mut router, mut classless, mut mtu) = (Ipv4Addr::BROADCAST, None, None, None);
        let (mut dns, mut ntp) = (Vec::new(), Vec::new());
        for (_, option) in reply.opts().iter() {
            match option {
                DhcpOption::ServerIdentifier(address) => server = Some(*address),
                DhcpOption::AddressLeaseTime(time) => seconds = Some((*time).max(MIN_LEASE_SECONDS)),
                DhcpOption::Renewal(time) => renew = Some(*time),
                DhcpOption::Rebinding(time) => rebind = Some(*time),
                DhcpOption::SubnetMask(value) => mask = *value,
                DhcpOption::Router(routers) => router = routers.first().copied(),
                DhcpOption::ClasslessStaticRoute(routes) => classless = Some(routes.clone()),
                DhcpOption::InterfaceMtu(value) => mtu = Some(u32::from(*value)).filter(|&mtu| mtu >= 1280),
                DhcpOption::DomainNameServer(servers) => dns.clone_from(servers),
                DhcpOption::NtpServers(servers) => ntp.clone_from(servers),
                _ => {}
            }
        }
        // RFC 3442: classless routes replace the router option.
        let routes = classless.unwrap_or_else(|| router.map(|via| (Ipv4Net::default(), via)).into_iter().collect());
        let seconds = seconds?;
        let rebind = rebind.filter(|time| (2..seconds).contains(time)).unwrap_or(seconds - seconds / 8);
        let renew = renew.filter(|time| (1..rebind).contains(time)).unwrap_or((seconds / 2).min(rebind));
        let to_uptime = |seconds: u32| sent_at + Duration::from_secs(seconds.into());
        Some(Self {
            address: Ipv4Net::with_netmask(ip, mask).ok()?,
            server: server?,
            routes: routes
                .iter()
                .map(|(to, via)| (to.trunc(), Some(*via).filter(|via| !via.is_unspecified())))
                .collect(),
            dns,
            ntp,
            mtu,
            renew: to_uptime(renew),
            rebind: to_uptime(rebind),
            expires: to_uptime(seconds),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_times_are_always_ordered() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let mut time = || [0, 1, rng.u32(..100), rng.u32(..), u32::MAX][rng.usize(..5)];
            let mut reply = Message::default();
            reply.set_yiaddr([10, 0, 0, 9]);
            reply.opts_mut().insert(DhcpOption::ServerIdentifier([10, 0, 0, 1].into()));
            for option in [DhcpOption::AddressLeaseTime, DhcpOption::Renewal, DhcpOption::Rebinding] {
                reply.opts_mut().insert(option(time()));
            }
            let lease = Lease::from_reply(&reply, Duration::ZERO).unwrap();
            assert!(!lease.renew.is_zero() && lease.renew <= lease.rebind && lease.rebind < lease.expires, "{lease:?}");
        }
    }
}
