//! The messages that a client and a server exchange inside TLS before a link starts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{link_kind::LinkKind, rdma::Port, response::Refusal, secret::Secret, window::AddressWindow};

/// The version of everything that a client and its worker exchange over a link. Both must have the same one.
///
/// Only [`ClientHello::Open`] checks it. Leases and version queries work across versions, and a client can resume with
/// its worker after the daemon has been upgraded.
pub const CUDA_WIRE_VERSION: u32 = 2;
/// The maximum number of sockets that can join a connection.
pub const MAX_EXTRA_SOCKETS: usize = 16;
const CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: i32 = 803;

/// The client's first message on each socket.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientHello {
    /// Requests a worker. The response is an [`OpenResponse`].
    Open(OpenRequest),
    /// Reconnects to the worker that this tenant opened with `token`. The response is an [`OpenResponse`] with a new
    /// token for [`Self::Join`], or `None` if the worker has exited.
    Resume { token: Secret },
    /// Adds this socket to the connection that `token` identifies. The response is `()`.
    Join { token: Secret },
    /// Requests the newest CUDA version that the server's driver supports.
    Version,
    /// Requests the `Topology` of the server's GPUs and adapters. Release 0.1.0 lacks this.
    Topology,
    /// Switches the session to the lease protocol.
    Leases,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenRequest {
    pub library: Library,
    pub window: AddressWindow,
    /// The comma-separated IDs of the leases whose devices the worker serves. `None` selects the unleased devices.
    #[serde(default, rename = "seat")]
    pub assignment_id: Option<String>,
    /// The client's `CUDA_*` variables. The server passes only those on its allowlist to the worker.
    pub environment: BTreeMap<String, String>,
    #[serde(default = "WireVersion::initial")]
    pub wire_version: WireVersion,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Library {
    #[default]
    Cuda,
    Nvml,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OpenResponse {
    pub token: Secret,
    /// The name of an abstract Unix socket. To use shared memory, a local client connects to it and sends `token`.
    pub socket: String,
    /// The client checks this too, because a 0.1.0 server ignores [`OpenRequest::wire_version`].
    #[serde(default = "WireVersion::initial")]
    pub wire_version: WireVersion,
}

impl OpenResponse {
    pub fn new(token: Secret, socket: String) -> Self {
        Self { token, socket, wire_version: WireVersion::default() }
    }
}

/// The client's messages after [`OpenResponse`]. If the server refuses a transport, the client can request another.
#[derive(Debug, Serialize, Deserialize)]
pub enum TransportRequest {
    /// Requests the ivshmem slice that starts with the token. The response is `()`.
    #[serde(rename = "slice")]
    Ivshmem,
    /// Requests RDMA from one of these ports, listed in order of preference. The response is a `Route`.
    #[serde(rename = "ports")]
    Rdma(Vec<Port>),
    /// The last message, sent after the link's other sockets have joined. The response is `()`, then the link starts.
    #[serde(rename = "link")]
    Start(LinkKind),
}

/// One side's [`CUDA_WIRE_VERSION`]. The default is this build's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireVersion(pub u32);

impl Default for WireVersion {
    fn default() -> Self {
        Self(CUDA_WIRE_VERSION)
    }
}

impl WireVersion {
    /// The version of release 0.1.0, whose messages omit the field.
    fn initial() -> Self {
        Self(1)
    }

    /// Returns a refusal that names the side to upgrade, unless `client` equals `server`.
    pub fn check_match(client: Self, server: Self) -> Result<(), Refusal> {
        let (Self(client), Self(server)) = (client, server);
        if client == server {
            return Ok(());
        }
        let older_side = if client < server { "the Outboard client on the program's machine" } else { "gpu-serverd" };
        Err(Refusal {
            reason: format!(
                "the client uses CUDA wire version {client} and the server uses version {server}; upgrade {older_side}"
            ),
            status: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json, to_value};
    use zerocopy::FromBytes;

    use super::*;
    use crate::encoding::{DecodeError, MessageHeader, decode, encode};

    #[test]
    fn released_messages_round_trip() {
        let token = [7; 32];
        for hello in
            [json!("version"), json!("leases"), json!({"join": {"token": token}}), json!({"resume": {"token": token}})]
        {
            assert_eq!(to_value(from_value::<ClientHello>(hello.clone()).unwrap()).unwrap(), hello);
        }
        let port = json!({
            "device": "mlx5_0", "number": 1, "lid": null, "gid": "fe80::1", "gid_index": 3, "global": true, "mtu": 5,
            "partitions": [{"index": 0, "key": 65535}],
        });
        for request in [json!("slice"), json!({"ports": [port]}), json!({"link": "ivshmem"})] {
            assert_eq!(to_value(from_value::<TransportRequest>(request.clone()).unwrap()).unwrap(), request);
        }
        assert_eq!(encode(&ClientHello::Leases), b"OUTBOARD\x01\0\0\0\x08\0\0\0\"leases\"");
    }

    #[test]
    fn missing_wire_version_means_1() {
        let request = json!({"library": "nvml", "window": 2, "seat": "a,b", "environment": {}});
        let request: OpenRequest = from_value(request).unwrap();
        assert_eq!((request.assignment_id.as_deref(), request.wire_version), (Some("a,b"), WireVersion(1)));
        let response = json!({"token": Value::from(vec![7; 32]), "socket": "name"});
        assert_eq!(from_value::<OpenResponse>(response).unwrap().wire_version, WireVersion(1));
    }

    #[test]
    fn version_mismatch_names_older_side() {
        let check = |client, server| WireVersion::check_match(WireVersion(client), WireVersion(server));
        assert!(check(2, 2).is_ok());
        assert!(check(1, 2).unwrap_err().reason.contains("upgrade the Outboard client"));
        assert!(check(2, 1).unwrap_err().reason.contains("upgrade gpu-serverd"));
    }

    #[test]
    fn corrupt_header_is_rejected() {
        let original = encode(&ClientHello::Open(OpenRequest::default()));
        let parse = |bytes: &[u8]| {
            let (header, body) = MessageHeader::read_from_prefix(bytes).unwrap();
            decode::<ClientHello>(&body[..header.validate()?.min(body.len())])
        };
        assert!(matches!(parse(&original), Ok(ClientHello::Open(request)) if request == OpenRequest::default()));
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let (mut corrupt, offset) = (original.clone(), rng.usize(..original.len()));
            corrupt[offset] ^= rng.u8(1..);
            match parse(&corrupt) {
                Ok(_) => assert!(offset >= 12, "a corrupt magic number or version was accepted"),
                Err(error) => assert_eq!((8..12).contains(&offset), matches!(error, DecodeError::Version(_))),
            }
        }
    }
}
