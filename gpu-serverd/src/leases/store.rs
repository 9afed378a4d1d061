//! The lease file, `leases.json`.
//!
//! On a full file system the file cannot be replaced. An empty tombstone file, which needs no data block, then records
//! each lease that has ended, so that a restart does not restore it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use outboard_common::fs::{AtomicFile, MODE_PRIVATE};
use serde::{Deserialize, Serialize};

use super::table::{Drain, Snapshot, WHOLE_SERVER};

pub const LEASE_FILE_NAME: &str = "leases.json";
const TOMBSTONE_PREFIX: &str = "ended.";
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct IgnoredContent {}

pub struct LeaseStore {
    directory: PathBuf,
    /// The contents of the file, ignoring tombstones.
    stored: Snapshot,
    has_tombstones: bool,
}

impl LeaseStore {
    /// If the file is corrupt, the returned snapshot has no leases and drains the whole server.
    pub fn open(directory: &Path) -> Result<(Self, Snapshot)> {
        let path = directory.join(LEASE_FILE_NAME);
        let load = || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Ok(Snapshot::default())),
            bytes => parse_snapshot(&bytes?),
        };
        let parsed = load().with_context(|| format!("cannot use {}; fix that, or pass --state DIR", path.display()))?;
        let mut store = Self { directory: directory.into(), stored: Snapshot::default(), has_tombstones: true };
        let snapshot = match parsed {
            Ok(mut snapshot) => {
                store.stored = snapshot.clone();
                snapshot.leases.retain(|lease| !store.tombstone_path(&lease.id).exists());
                snapshot
            }
            Err(error) => store.start_recovery(&error),
        };
        Ok((store, snapshot))
    }

    /// Keeps a copy of the corrupt file. The server must still start, because a node has no shell for a repair.
    fn start_recovery(&mut self, error: &serde_json::Error) -> Snapshot {
        let (path, copy_path) = (self.directory.join(LEASE_FILE_NAME), self.directory.join("leases.corrupt"));
        log::error!(
            "{} is corrupt ({error}), so this server is drained until `outboard gpu undrain`; a copy is in {}",
            path.display(),
            copy_path.display()
        );
        let drain = Drain { deadline: SystemTime::now(), force: false, is_complete: false, is_recovery: true };
        let snapshot = Snapshot { drains: [(WHOLE_SERVER.into(), drain)].into(), ..Snapshot::default() };
        if let Err(error) = fs::copy(&path, &copy_path).and_then(|_| self.write_snapshot(snapshot.clone())) {
            log::warn!("cannot replace {}: {error}", path.display());
            // The corrupt file has the same effect on the next start as this snapshot.
            self.stored = snapshot.clone();
        }
        snapshot
    }

    /// Whether the file is known to equal `snapshot`.
    pub fn contains(&self, snapshot: &Snapshot) -> bool {
        self.stored == *snapshot
    }

    pub fn write_snapshot(&mut self, snapshot: Snapshot) -> io::Result<()> {
        if let Err(error) = self.replace_file(&snapshot) {
            self.has_tombstones = true;
            for lease in self.stored.leases.iter().filter(|&lease| !snapshot.leases.contains(lease)) {
                let _ = File::create(self.tombstone_path(&lease.id));
            }
            return Err(error);
        }
        self.stored = snapshot;
        if std::mem::take(&mut self.has_tombstones) {
            self.remove_tombstones();
        }
        Ok(())
    }

    fn replace_file(&self, snapshot: &Snapshot) -> io::Result<()> {
        let path = self.directory.join(LEASE_FILE_NAME);
        let mut file = AtomicFile::create_with_temp_path(&path, path.with_extension("draft"), MODE_PRIVATE)?;
        file.write_all(&serde_json::to_vec(&Versioned { version: FORMAT_VERSION, content: snapshot })?)?;
        // A lease that came back after a power failure would hold its device, and count as usage, for a whole TTL.
        let has_ended_lease = self.stored.leases.iter().any(|lease| !snapshot.details.contains_key(&lease.id));
        if has_ended_lease || snapshot.drains != self.stored.drains {
            return file.commit();
        }
        // A power failure also ends the programs, so it may undo this change. It must not truncate the file.
        file.as_file().sync_data()?;
        file.commit_without_sync()
    }

    fn tombstone_path(&self, lease_id: &str) -> PathBuf {
        self.directory.join(format!("{TOMBSTONE_PREFIX}{lease_id}"))
    }

    fn remove_tombstones(&self) {
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(TOMBSTONE_PREFIX.as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// Returns the UUIDs that the leases and drains in `directory` name, and none if its lease file is unusable.
pub fn read_referenced_devices(directory: &Path) -> Vec<String> {
    let bytes = fs::read(directory.join(LEASE_FILE_NAME)).unwrap_or_default();
    let Ok(Ok(Snapshot { leases, drains, .. })) = parse_snapshot(&bytes) else { return Vec::new() };
    leases.into_iter().map(|lease| lease.device).chain(drains.into_keys()).collect()
}

/// The outer error is an unsupported version, and the inner error is corruption.
fn parse_snapshot(bytes: &[u8]) -> Result<serde_json::Result<Snapshot>> {
    if let Ok(Versioned::<IgnoredContent> { version, .. }) = serde_json::from_slice(bytes) {
        ensure!(version == FORMAT_VERSION, "the file has version {version}, and this release reads {FORMAT_VERSION}");
    }
    Ok(serde_json::from_slice::<Versioned<Snapshot>>(bytes).map(|file| file.content))
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use outboard_protocol::lease::DeviceRequest;

    use super::*;
    use crate::leases::table::LeaseTable;
    use crate::leases::table::tests::{create_drain, grant_devices};

    fn create_snapshot() -> Snapshot {
        let mut table = LeaseTable::default();
        grant_devices(&mut table, &[DeviceRequest::Whole, DeviceRequest::Share { memory: 5 }], Instant::now()).unwrap();
        table.drains.insert(WHOLE_SERVER.into(), create_drain());
        table.to_snapshot()
    }

    #[test]
    fn snapshot_round_trips() {
        let (directory, snapshot) = (tempfile::tempdir().unwrap(), create_snapshot());
        LeaseStore::open(directory.path()).unwrap().0.write_snapshot(snapshot.clone()).unwrap();
        assert_eq!(LeaseStore::open(directory.path()).unwrap().1, snapshot);
    }

    #[test]
    fn every_truncation_is_detected() {
        let bytes = serde_json::to_vec(&Versioned { version: FORMAT_VERSION, content: create_snapshot() }).unwrap();
        assert!((0..bytes.len()).all(|len| parse_snapshot(&bytes[..len]).unwrap().is_err()));
    }

    #[test]
    fn newer_version_is_rejected() {
        assert!(parse_snapshot(br#"{"version":2,"leases":7}"#).unwrap_err().to_string().contains("version 2"));
    }
}
