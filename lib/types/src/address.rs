//! Host names, IP addresses and ports.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;

use crate::name::{Name, is_dns_label};
use crate::string_value::InvalidValue;
use crate::{define_validated_string, impl_string_serde};

/// A resolver parses all-numeric labels as an IPv4 address, as inet_aton(3) describes: "1" is 0.0.0.1.
fn is_numeric_label(label: &str) -> bool {
    let (digits, radix) = label.strip_prefix("0x").or(label.strip_prefix("0X")).map_or((label, 10), |rest| (rest, 16));
    digits.chars().all(|digit| digit.is_digit(radix))
}

define_validated_string!(
    /// An IP address or a DNS name.
    Host,
    "an IP address or host name",
    "write it with no port or prefix length, such as \"192.0.2.5\" or \"gpu1.example.org\"",
    |text| text.parse::<IpAddr>().is_ok()
        || (text.len() <= 253
            && text.split('.').all(is_dns_label)
            && !text.split('.').all(is_numeric_label))
);

impl Host {
    /// Returns the IP address, or `None` for a DNS name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        self.0 == "localhost" || self.ip().is_some_and(|ip| ip.is_loopback())
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self(ip.to_string())
    }
}

impl From<&Name> for Host {
    fn from(name: &Name) -> Self {
        Self(name.to_string())
    }
}

/// A host and a port. `Display` writes the format that `ToSocketAddrs` parses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let host = match host.strip_prefix('[') {
                Some(rest) => IpAddr::V6(rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?).into(),
                None if host.contains(':') => return None,
                None => host.parse().ok()?,
            };
            Some(Self { host, port: port.parse().ok().filter(|&port| port != 0)? })
        };
        parse().ok_or_else(|| {
            InvalidValue::new(text, "a host and port", "write \"192.0.2.5:514\" or \"[2001:db8::5]:514\"")
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.ip() {
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            _ => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// An IP address with its prefix length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cidr(pub IpNet);

impl FromStr for Cidr {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let remedy = "write \"192.0.2.5/24\" or \"2001:db8::5/64\"";
        text.parse().map(Self).map_err(|_| InvalidValue::new(text, "an address with a prefix length", remedy))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl_string_serde!(Endpoint, Cidr);
