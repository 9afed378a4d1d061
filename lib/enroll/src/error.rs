//! Errors of either side of an enrollment.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot generate a key")]
    Key(#[from] rcgen::Error),
    #[error("cannot encode the enrollment request")]
    Encode(#[from] serde_json::Error),
    #[error("cannot connect to the netboot server at {url}")]
    Http { url: String, source: Box<ureq::Error> },
    #[error("the netboot server refused to enroll this node (HTTP {status}): {reason}")]
    Refused { status: u16, reason: String },
    #[error("the enrollment request has version {actual}, but this server supports version {expected}")]
    Version { actual: u32, expected: u32 },
    #[error("the TPM signature is not valid for the requested key")]
    Signature,
    #[error("invalid enrollment code {0:?}; copy the 20 hexadecimal digits from the node's console")]
    Code(String),
}
