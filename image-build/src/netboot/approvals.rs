//! The enrollment code that is approved for each node, stored as one file per node beside the cluster's keys. Deleting
//! the file withdraws the approval, and so does revoking the key that was last certified under it.

use std::{fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{MODE_PUBLIC, write_if_changed};
use outboard_config::{ClusterFile, KeyDirectory, Name};
use outboard_enroll::Code;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Approval {
    version: u32,
    code: String,
    /// The fingerprint of the key that was last certified under this approval.
    key: Option<String>,
}

fn get_approval_path(keys: &KeyDirectory, node: &Name) -> PathBuf {
    keys.dir().join("approved").join(format!("{node}.json"))
}

pub fn write_approval(keys: &KeyDirectory, node: &Name, code: Code, key: Option<String>) -> Result<()> {
    let json = serde_json::to_vec(&Approval { version: VERSION, code: code.to_string(), key })?;
    Ok(write_if_changed(get_approval_path(keys, node), json, MODE_PUBLIC)?)
}

pub fn read_approval(file: &ClusterFile, node: &Name) -> Result<Option<Code>> {
    let keys = &file.keys();
    let read = || {
        let approval: Approval = match fs::read(get_approval_path(keys, node)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        ensure!(
            approval.version == VERSION,
            "the file has version {}, but this release supports version {VERSION}",
            approval.version
        );
        let is_revoked = approval.key.is_some_and(|key| file.config.is_revoked(&key));
        Ok(Some(approval.code.parse()?).filter(|_| !is_revoked))
    };
    read().with_context(|| format!("cannot read {}", get_approval_path(keys, node).display()))
}

#[cfg(test)]
mod tests {
    use outboard_config::Strictness;

    use super::*;

    #[test]
    fn revocation_withdraws_approval() {
        let (directory, key, node) = (tempfile::tempdir().unwrap(), "a".repeat(64), "n".parse().unwrap());
        let text =
            format!("cluster.name = 'a'\nnode = [{{ name = 'n', role = 'both' }}]\nrevoked = [{{ key = '{key}' }}]");
        let file = ClusterFile::from_text(&directory.path().join("cluster.toml"), text, Strictness::Strict).unwrap();
        let code = "0".repeat(20).parse().unwrap();
        for (last_key, expected) in [(Some("b".repeat(64)), Some(code)), (Some(key), None), (None, Some(code))] {
            write_approval(&file.keys(), &node, code, last_key).unwrap();
            assert_eq!(read_approval(&file, &node).unwrap(), expected);
        }
    }
}
