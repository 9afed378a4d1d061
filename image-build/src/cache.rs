//! A cache for the results of slow steps. Each entry is a directory that is named after a digest of the step's inputs.

use std::{
    fmt::Debug,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use aws_lc_rs::digest;
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;
use walkdir::{WalkDir, os::unix::MetadataExt};

/// Part of every key. Increment it when the contents of an entry change.
const FORMAT: u32 = 1;
const SECONDS_PER_DAY: u64 = 24 * 3600;
const MAX_UNUSED_AGE: Duration = Duration::from_secs(30 * SECONDS_PER_DAY);
const RECORD_FILE: &str = "record.json";

/// A digest of a step's inputs.
#[derive(Clone)]
pub struct CacheKey(digest::Context);

impl CacheKey {
    pub fn new(value: impl Debug) -> Self {
        Self(digest::Context::new(&digest::SHA256)).with_value((FORMAT, value))
    }

    pub fn with_value(mut self, value: impl Debug) -> Self {
        self.0.update(format!("{value:?}\0").as_bytes());
        self
    }

    /// Adds the contents of the file or directory at `path`, but not `path` itself.
    pub fn with_file_contents(mut self, path: &Path) -> Result<Self> {
        let mut buffer = vec![0; 1 << 16];
        for entry in walk_sorted(path) {
            let entry = entry?;
            let metadata = entry.metadata()?;
            self = self.with_value((entry.path().strip_prefix(path)?, metadata.mode() & 0o170_100));
            if metadata.is_symlink() {
                self = self.with_value(fs::read_link(entry.path())?);
            } else if metadata.is_file() {
                self = self.with_value(metadata.len());
                let mut file = File::open(entry.path()).with_context(|| entry.path().display().to_string())?;
                while let length @ 1.. = file.read(&mut buffer)? {
                    self.0.update(&buffer[..length]);
                }
            }
        }
        Ok(self)
    }

    fn to_bytes(&self) -> [u8; 16] {
        let hash = self.0.clone().finish();
        std::array::from_fn(|index| hash.as_ref()[index])
    }

    pub fn to_hex(&self) -> String {
        hex::encode(self.to_bytes())
    }

    /// Replaces a random UUID, so that builds are reproducible.
    pub fn to_uuid(&self) -> Uuid {
        uuid::Builder::from_custom_bytes(self.to_bytes()).into_uuid()
    }
}

/// Iterates over `path` and everything below it, in an order that does not depend on the file system.
pub fn walk_sorted(path: &Path) -> impl Iterator<Item = Result<walkdir::DirEntry>> {
    WalkDir::new(path).sort_by_file_name().into_iter().map(|entry| Ok(entry?))
}

pub struct Cache {
    dir: PathBuf,
}

impl Cache {
    pub fn open(dir: &Path) -> Result<Self> {
        // The entries have their own subdirectory, because old ones are deleted from it.
        let dir = dir.join("entries");
        fs::create_dir_all(&dir).with_context(|| format!("cannot create the cache {}", dir.display()))?;
        let cache = Self { dir: dir.canonicalize()? };
        for entry in fs::read_dir(&cache.dir)?.flatten() {
            if entry.path().join(RECORD_FILE).exists() && get_age(&entry.path()) > MAX_UNUSED_AGE {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(cache)
    }

    /// Returns the entry's directory and its record. If the entry does not exist or `refresh` is set, it first calls
    /// `create_entry` with an empty directory. Entries appear atomically, and builds that share a cache wait for each
    /// other.
    pub fn get_or_create<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        key: &CacheKey,
        refresh: bool,
        create_entry: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<(PathBuf, T)> {
        let dir = self.dir.join(format!("{kind}-{}", key.to_hex()));
        let lock = File::create(self.dir.join(format!("{kind}.lock")))?;
        lock.lock()?;
        if refresh || !dir.exists() {
            // With the lock held, anything at this path is left over from an interrupted build.
            let partial_directory = self.dir.join(format!("{kind}.partial"));
            remove_directory(&partial_directory)?;
            fs::create_dir(&partial_directory)?;
            let record = create_entry(&partial_directory)?;
            fs::write(partial_directory.join(RECORD_FILE), serde_json::to_vec(&record)?)?;
            remove_directory(&dir)?;
            fs::rename(&partial_directory, &dir)?;
        }
        let read = || -> Result<T> {
            File::open(&dir)?.set_modified(SystemTime::now())?;
            Ok(serde_json::from_slice(&fs::read(dir.join(RECORD_FILE))?)?)
        };
        let record = read().with_context(|| format!("the cache entry {} is corrupt; delete it", dir.display()))?;
        Ok((dir, record))
    }
}

fn get_age(path: &Path) -> Duration {
    path.metadata()
        .and_then(|metadata| metadata.modified())
        .ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

/// Returns the age of the entry in `dir`.
pub fn get_age_in_days(dir: &Path) -> u64 {
    get_age(&dir.join(RECORD_FILE)).as_secs() / SECONDS_PER_DAY
}

pub fn remove_directory(dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir).with_context(|| format!("cannot remove {}", dir.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn failed_refresh_keeps_entry() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(dir.path()).unwrap();
        let key = CacheKey::new("a");
        assert!(cache.get_or_create::<u8>("x", &key, false, |_| bail!("no network")).is_err());
        assert_eq!(cache.get_or_create("x", &key, false, |_| Ok(1)).unwrap().1, 1);
        assert!(cache.get_or_create::<u8>("x", &key, true, |_| bail!("no network")).is_err());
        assert_eq!(cache.get_or_create("x", &key, false, |_| Ok(2)).unwrap().1, 1);
        assert_eq!(cache.get_or_create("x", &key, true, |_| Ok(3)).unwrap().1, 3);
        assert_eq!(cache.get_or_create("x", &CacheKey::new("b"), false, |_| Ok(4)).unwrap().1, 4);
    }

    #[test]
    fn key_depends_only_on_contents() {
        let key = |text: &str| {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join("file"), text).unwrap();
            CacheKey::new(()).with_file_contents(dir.path()).unwrap().to_hex()
        };
        assert_eq!(key("a"), key("a"));
        assert_ne!(key("a"), key("b"));
    }
}
