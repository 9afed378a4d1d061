//! The keys that the cluster has revoked.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[revoked]] table")]
pub struct Revoked {
    /// The key's fingerprint: 64 hexadecimal digits, as `outboard key list` and the nodes' logs show it.
    pub key: String,
    /// The key's holder, as `outboard key list` shows it.
    pub holder: Option<String>,
}

pub fn is_fingerprint(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
