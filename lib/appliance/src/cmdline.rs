//! The `outboard.*` arguments of the kernel command line.

use std::{fmt, fs, io, str::FromStr};

use uuid::Uuid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read /proc/cmdline")]
    Read(#[source] io::Error),
    #[error("the kernel command line lacks {0}; boot the files that image-build wrote")]
    Missing(&'static str),
    #[error("the kernel argument {key}={value} is malformed; expected {expected}")]
    Malformed { key: &'static str, value: String, expected: &'static str },
}

/// The location of the root image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// In the slot whose label names this image.
    Slot(Uuid),
    /// In the initrd, at [`crate::paths::RAM_ROOT`].
    Ram,
}

/// The dm-verity parameters of a root image. It uses SHA-256 with no salt, and the hash tree directly follows the data.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Verity {
    /// In hexadecimal.
    pub root_hash: String,
    pub data_blocks: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cmdline {
    pub root: Root,
    pub verity: Verity,
    /// The URL from which a netbooted node requests its certificate.
    pub enroll_url: Option<String>,
}

const ROOT_KEY: &str = "outboard.root";
const VERITY_KEY: &str = "outboard.verity";
/// The netboot server appends this argument to the command line that `image-build` wrote.
pub const ENROLL_URL_KEY: &str = "outboard.enrol";

impl Cmdline {
    /// Parses the running kernel's command line.
    pub fn read() -> Result<Self, Error> {
        fs::read_to_string("/proc/cmdline").map_err(Error::Read)?.parse()
    }
}

impl FromStr for Cmdline {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self, Error> {
        // As with the kernel's own arguments, the last occurrence takes precedence.
        let find = |key: &str| line.split_whitespace().rev().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        let require = |key| find(key).ok_or(Error::Missing(key));
        let malformed = |key, value: &str, expected| Error::Malformed { key, value: value.to_owned(), expected };
        let (root, verity) = (require(ROOT_KEY)?, require(VERITY_KEY)?);
        Ok(Self {
            root: parse_root(root).ok_or_else(|| malformed(ROOT_KEY, root, "`ram` or IMAGE=UUID"))?,
            verity: parse_verity(verity).ok_or_else(|| malformed(VERITY_KEY, verity, "SHA256,BLOCKS"))?,
            enroll_url: find(ENROLL_URL_KEY).map(str::to_owned),
        })
    }
}

fn parse_root(value: &str) -> Option<Root> {
    match value {
        "ram" => Some(Root::Ram),
        _ => value.strip_prefix("IMAGE=")?.parse().ok().map(Root::Slot),
    }
}

fn parse_verity(value: &str) -> Option<Verity> {
    let (hash, blocks) = value.split_once(',')?;
    // A 32-bit count covers 16 TiB, and keeps sizes derived from it from overflowing.
    let data_blocks = blocks.parse::<u32>().ok()?.into();
    (hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| Verity { root_hash: hash.to_owned(), data_blocks })
}

impl fmt::Display for Cmdline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.root {
            Root::Slot(uuid) => write!(f, "{ROOT_KEY}=IMAGE={uuid}")?,
            Root::Ram => write!(f, "{ROOT_KEY}=ram")?,
        }
        write!(f, " {VERITY_KEY}={},{}", self.verity.root_hash, self.verity.data_blocks)?;
        self.enroll_url.iter().try_for_each(|url| write!(f, " {ENROLL_URL_KEY}={url}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_cmdline(rng: &mut fastrand::Rng) -> Cmdline {
        Cmdline {
            root: if rng.bool() { Root::Ram } else { Root::Slot(Uuid::from_u128(rng.u128(..))) },
            verity: Verity { root_hash: (0..64).map(|_| rng.digit(16)).collect(), data_blocks: rng.u32(..).into() },
            enroll_url: rng.bool().then(|| format!("http://192.0.2.1:{}/enrol/a", rng.u16(..))),
        }
    }

    #[test]
    fn round_trips_among_other_arguments() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let cmdline = generate_cmdline(&mut rng);
            let line = format!("outboard.root=old quiet {cmdline} outboard.rootless=1\n");
            assert_eq!(line.parse::<Cmdline>().unwrap(), cmdline);
        }
    }

    #[test]
    fn root_hash_is_always_hexadecimal() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let mut line: Vec<char> = generate_cmdline(&mut rng).to_string().chars().collect();
            let index = rng.usize(..line.len());
            line[index] = rng.choice([' ', ',', '=', 'é', '\0', 'g']).unwrap();
            if let Ok(parsed) = String::from_iter(line).parse::<Cmdline>() {
                assert_eq!(parsed.verity.root_hash.chars().filter(char::is_ascii_hexdigit).count(), 64);
            }
        }
    }

    #[test]
    fn errors_name_the_argument() {
        let error = |line: &str| line.parse::<Cmdline>().unwrap_err().to_string();
        assert!(error("outboard.root=ram").contains("lacks outboard.verity"));
        assert!(error("outboard.root=/dev/sda outboard.verity=0,0").contains("outboard.root=/dev/sda is malformed"));
    }
}
