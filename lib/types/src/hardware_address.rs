//! Ethernet MAC addresses and InfiniBand GUIDs.

use std::fmt;
use std::str::FromStr;

use crate::impl_string_serde;
use crate::string_value::InvalidValue;

/// Parses `N` bytes of hexadecimal, either ungrouped or in groups of two or four digits.
fn parse_hex_groups<const N: usize>(text: &str) -> Option<[u8; N]> {
    let groups: Vec<&str> = text.strip_prefix("0x").unwrap_or(text).split([':', '-', '.']).collect();
    let width = groups[0].len();
    let digits = groups.concat();
    let is_uniform = [2, 4, 2 * N].contains(&width) && groups.iter().all(|group| group.len() == width);
    if !is_uniform || digits.len() != 2 * N || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    u64::from_str_radix(&digits, 16).ok()?.to_be_bytes()[8 - N..].try_into().ok()
}

fn write_hex(bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.pad(&bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":"))
}

/// A unicast, non-zero Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl FromStr for Mac {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let remedy = "write six pairs of hexadecimal digits, such as \"02:00:00:00:00:01\"";
        let bytes = parse_hex_groups(text).ok_or_else(|| InvalidValue::new(text, "a MAC address", remedy))?;
        if bytes[0] & 1 == 1 || bytes == [0; 6] {
            let remedy = "the address is zero or multicast, so check the first two digits";
            return Err(InvalidValue::new(text, "a port's MAC address", remedy));
        }
        Ok(Self(bytes))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_hex(&self.0, f)
    }
}

/// An InfiniBand node or port GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(pub [u8; 8]);

impl FromStr for Guid {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let remedy = "write 16 hexadecimal digits as ibstat prints them, such as \"0x0002c90300a1b2c3\"";
        let bytes = parse_hex_groups(text).filter(|bytes| *bytes != [0; 8]);
        bytes.map(Self).ok_or_else(|| InvalidValue::new(text, "a GUID", remedy))
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_hex(&self.0, f)
    }
}

impl_string_serde!(Mac, Guid);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mac_parses_in_every_notation() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mac = Mac([rng.u8(1..128) << 1, rng.u8(..), rng.u8(..), rng.u8(..), rng.u8(..), rng.u8(..)]);
            let (with_colons, ungrouped) = (mac.to_string(), mac.to_string().replace(':', ""));
            let dotted = format!("{}.{}.{}", &ungrouped[..4], &ungrouped[4..8], &ungrouped[8..]);
            for text in [with_colons.to_uppercase(), with_colons.replace(':', "-"), with_colons, ungrouped, dotted] {
                assert_eq!(text.parse(), Ok(mac), "{text}");
            }
        }
    }

    #[test]
    fn malformed_mac_is_rejected() {
        for text in ["2:0:0:0:0:1", "+2:00:00:00:00:01", "01:00:5e:00:00:01", ""] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }

    #[test]
    fn guid_parses_in_every_notation() {
        for text in ["0x0002c90300a1b2c3", "0002:c903:00a1:b2c3", "00:02:c9:03:00:a1:b2:c3"] {
            assert_eq!(text.parse(), Ok(Guid([0, 2, 0xc9, 3, 0, 0xa1, 0xb2, 0xc3])));
        }
    }
}
