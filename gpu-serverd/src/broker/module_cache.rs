//! An LRU cache of CUDA module images, keyed by digest, so that a tenant's next program need not upload them again.
//!
//! Entries are private to a tenant, because nothing verifies an image against its digest.

use std::fs::File;
use std::os::fd::OwnedFd;

use lru::LruCache;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use outboard_calls::types::BrokerKey;
use outboard_protocol::daemon::IMAGE_SEALS;

const MAX_BYTES_PER_TENANT: u64 = 1 << 30;
const MAX_TOTAL_BYTES: u64 = 4 << 30;
/// Each entry is charged at least this size, which bounds the number of open descriptors.
const MIN_ENTRY_BYTES: u64 = 1 << 20;

struct Entry {
    fd: OwnedFd,
    charged_bytes: u64,
}

/// Keyed by tenant and digest.
pub struct ModuleCache(LruCache<(String, BrokerKey), Entry>);

impl Default for ModuleCache {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl ModuleCache {
    /// Returns `false` if the file is too large, or lacks the seals that fix its size.
    pub fn insert_sealed(&mut self, tenant: &str, digest: BrokerKey, fd: OwnedFd) -> bool {
        let file = File::from(fd);
        let seals = fcntl(&file, FcntlArg::F_GET_SEALS).map_or(SealFlag::empty(), SealFlag::from_bits_retain);
        match file.metadata() {
            Ok(metadata) if seals.contains(IMAGE_SEALS) && metadata.len() <= MAX_BYTES_PER_TENANT => {
                self.insert_image(tenant, digest, file.into(), metadata.len());
                true
            }
            _ => false,
        }
    }

    pub fn find_image(&mut self, tenant: &str, digest: BrokerKey) -> Option<&OwnedFd> {
        self.0.get(&(tenant.into(), digest)).map(|entry| &entry.fd)
    }

    fn insert_image(&mut self, tenant: &str, digest: BrokerKey, fd: OwnedFd, size_bytes: u64) {
        self.0.put((tenant.into(), digest), Entry { fd, charged_bytes: size_bytes.max(MIN_ENTRY_BYTES) });
        self.evict_over_limit(MAX_BYTES_PER_TENANT, |owner| owner == tenant);
        self.evict_over_limit(MAX_TOTAL_BYTES, |_| true);
    }

    /// Among the entries whose tenant satisfies `is_selected`, keeps the most recently used that fit in `limit_bytes`.
    fn evict_over_limit(&mut self, limit_bytes: u64, is_selected: impl Fn(&str) -> bool) {
        let (mut total_bytes, mut evicted_keys) = (0, Vec::new());
        for (key, entry) in self.0.iter().filter(|((tenant, _), _)| is_selected(tenant)) {
            total_bytes += entry.charged_bytes;
            if total_bytes > limit_bytes {
                evicted_keys.push(key.clone());
            }
        }
        evicted_keys.iter().for_each(|key| drop(self.0.pop(key)));
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    fn open_null_device() -> OwnedFd {
        File::open("/dev/null").unwrap().into()
    }

    #[test]
    fn entries_are_private_to_tenant() {
        let mut cache = ModuleCache::default();
        cache.insert_image("a", [1; 32], open_null_device(), 1);
        assert!(cache.find_image("a", [1; 32]).is_some());
        assert!(cache.find_image("b", [1; 32]).is_none());
    }

    #[test]
    fn tenant_evicts_only_its_least_recent_entry() {
        let mut cache = ModuleCache::default();
        cache.insert_image("b", [1; 32], open_null_device(), 1);
        for digest in [2, 3, 4] {
            cache.insert_image("a", [digest; 32], open_null_device(), MAX_BYTES_PER_TENANT / 2);
            assert!(cache.find_image("a", [2; 32]).is_some());
        }
        assert!(cache.find_image("a", [3; 32]).is_none());
        assert!(cache.find_image("b", [1; 32]).is_some());
    }

    #[test]
    fn unsealed_file_is_rejected() {
        for fd in [memfd_create("image", MFdFlags::MFD_ALLOW_SEALING).unwrap(), open_null_device()] {
            assert!(!ModuleCache::default().insert_sealed("a", [0; 32], fd));
        }
    }
}
