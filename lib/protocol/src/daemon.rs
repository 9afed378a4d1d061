//! Messages between `gpu-serverd` and its workers.
//!
//! Workers outlive an upgrade of the daemon, so the encoding of everything here is fixed.

use nix::fcntl::SealFlag;
use serde::{Deserialize, Serialize};

/// The daemon's first packet to a worker.
///
/// Its file descriptors are, in order: the accounting page of each device, the swap page if `is_swappable` is set, the
/// socket on which the client's links arrive, and (only from the daemon that started the worker) the listening socket
/// for later daemons.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    /// The daemon's [`crate::accounting::VERSION`].
    #[serde(rename = "sheet_version")]
    pub page_version: u32,
    pub tenant: String,
    /// Each device's UUID, and the index of the worker's counters in that device's accounting page.
    pub devices: Vec<(String, usize)>,
    /// Distinguishes servers on one machine, whose tenants may have equal names. `None` for a private server.
    pub server: Option<u64>,
    /// The only device is a swappable share.
    #[serde(default, rename = "swappable", skip_serializing_if = "std::ops::Not::not")]
    pub is_swappable: bool,
}

/// The worker's file descriptor for the directory of the driver's JIT cache.
pub const JIT_CACHE_FD: i32 = 99;

/// The first byte of a worker's request to the daemon's descriptor broker. A 32-byte key follows.
///
/// The reply is one byte, 1 for success, with a file descriptor for `ImportFd` and `LoadImage`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum BrokerOp {
    ExportFd = 0,
    ImportFd = 1,
    RevokeFd = 2,
    /// The key is the digest of a code image.
    StoreImage = 3,
    /// The key is the digest of a code image.
    LoadImage = 4,
}

/// Seals required on a code image's memfd, so that a worker cannot grow it after the daemon has counted its size.
pub const IMAGE_SEALS: SealFlag = SealFlag::F_SEAL_GROW.union(SealFlag::F_SEAL_WRITE);

/// The amount by which an account may exceed a limit.
///
/// The driver makes some allocations that cannot be rejected, such as a kernel's code on first use. A client at its
/// pinned-memory limit also still needs staging buffers.
pub const QUOTA_MARGIN_BYTES: u64 = 256 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignment_encoding_is_stable() {
        let assignment = Assignment {
            page_version: 1,
            tenant: "ada".into(),
            devices: vec![("GPU-1".into(), 3)],
            server: Some(7),
            is_swappable: false,
        };
        let expected = r#"{"sheet_version":1,"tenant":"ada","devices":[["GPU-1",3]],"server":7}"#;
        assert_eq!(serde_json::to_string(&assignment).unwrap(), expected);
    }
}
