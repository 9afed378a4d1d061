//! Message encoding: a [`MessageHeader`] followed by JSON.

use serde::{Serialize, de::DeserializeOwned};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The version in every [`MessageHeader`]. Lease requests, version queries and stored worker records all use it, so a
/// change to the CUDA calls or the links raises `handshake::CUDA_WIRE_VERSION` instead.
pub const ENCODING_VERSION: u32 = 1;
const MAX_BODY_BYTES: u32 = 64 << 10;
const MAGIC: [u8; 8] = *b"OUTBOARD";

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the peer does not speak Outboard's protocol")]
    BadMagic,
    #[error("the peer uses protocol version {0} and this side uses version {ENCODING_VERSION}; upgrade the older one")]
    Version(u32),
    #[error("a handshake message of {0} bytes is over the limit of {MAX_BODY_BYTES}")]
    Oversized(u32),
    #[error("malformed handshake message: {0}")]
    Json(serde_json::Error),
}

/// The layout is the same in every version, so that a version mismatch can always be reported.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct MessageHeader {
    magic: [u8; 8],
    version: u32,
    body_len: u32,
}

impl MessageHeader {
    /// Checks the magic number, version and length. Returns the length of the body in bytes.
    pub fn validate(&self) -> Result<usize, DecodeError> {
        match *self {
            Self { magic, .. } if magic != MAGIC => Err(DecodeError::BadMagic),
            Self { version, .. } if version != ENCODING_VERSION => Err(DecodeError::Version(version)),
            Self { body_len, .. } if body_len > MAX_BODY_BYTES => Err(DecodeError::Oversized(body_len)),
            Self { body_len, .. } => Ok(body_len as usize),
        }
    }
}

/// Returns the header followed by the body.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = serde_json::to_vec(message).expect("maps in messages have string keys");
    let body_len = body.len().try_into().unwrap_or(u32::MAX);
    [MessageHeader { magic: MAGIC, version: ENCODING_VERSION, body_len }.as_bytes(), &body].concat()
}

/// Parses `body`, the bytes that follow a header.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    serde_json::from_slice(body).map_err(DecodeError::Json)
}
