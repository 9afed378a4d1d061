//! Memory and disk sizes.

use std::fmt;
use std::str::FromStr;

use crate::impl_string_serde;
use crate::string_value::InvalidValue;

/// An amount of memory or disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub mib: u32,
}

const UNITS: [(&str, u32); 3] = [("TiB", 1 << 20), ("GiB", 1 << 10), ("MiB", 1)];

impl Size {
    pub const fn bytes(self) -> u64 {
        (self.mib as u64) << 20
    }
}

impl FromStr for Size {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let parse_with_unit =
            |(unit, scale)| text.strip_suffix::<&str>(unit)?.trim_end().parse::<u32>().ok()?.checked_mul(scale);
        let remedy = "write a whole number above 0 and MiB, GiB or TiB, such as \"32GiB\"";
        let mib = UNITS.into_iter().find_map(parse_with_unit).filter(|&mib| mib > 0);
        mib.map(|mib| Self { mib }).ok_or_else(|| InvalidValue::new(text, "a size", remedy))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, scale) = UNITS.into_iter().find(|&(_, scale)| self.mib.is_multiple_of(scale)).unwrap_or(UNITS[2]);
        f.pad(&format!("{}{unit}", self.mib / scale))
    }
}

impl_string_serde!(Size);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_round_trips() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let size = Size { mib: rng.u32(1..4096) << rng.u32(..=20) };
            assert_eq!(size.to_string().parse(), Ok(size));
        }
        assert_eq!("32 GiB".parse::<Size>().unwrap().bytes(), 32 << 30);
    }
}
