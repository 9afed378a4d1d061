//! Registered memory, and the checks that an adapter makes before each access.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use parking_lot::RwLock;

pub struct RegionTable {
    /// Maps each key to its address range and access flags.
    regions: RwLock<BTreeMap<u32, (Range<usize>, u32)>>,
    /// Models `RLIMIT_MEMLOCK`.
    max_locked_bytes: Option<u64>,
}

/// Removes its region on drop.
pub struct Registration {
    table: Arc<RegionTable>,
    pub key: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.table.regions.write().remove(&self.key);
    }
}

impl RegionTable {
    pub fn new(max_locked_bytes: Option<u64>) -> Self {
        Self { regions: RwLock::default(), max_locked_bytes }
    }

    pub fn register(self: &Arc<Self>, range: Range<usize>, access: u32) -> io::Result<Registration> {
        let count_locked_bytes = || self.regions.read().values().map(|(range, _)| range.len()).sum::<usize>();
        if self.max_locked_bytes.is_some_and(|limit| (count_locked_bytes() + range.len()) as u64 > limit) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        // Real registration faults the pages in, so that transfers do not.
        let start = range.start & !4095;
        let advice = if access == 0 { libc::MADV_POPULATE_READ } else { libc::MADV_POPULATE_WRITE };
        // SAFETY: the advice does not change the contents.
        let populate = |len| unsafe { libc::madvise(start as _, len, advice) } == 0;
        // A length of 0 only tests whether the kernel supports the advice.
        if !populate(range.end - start) && populate(0) {
            return Err(io::Error::from_raw_os_error(libc::EFAULT));
        }
        let mut regions = self.regions.write();
        let key = std::iter::repeat_with(|| fastrand::u32(..)).find(|key| !regions.contains_key(key)).unwrap_or(0);
        regions.insert(key, (range, access));
        Ok(Registration { table: self.clone(), key })
    }

    /// Calls `operation` if `key` allows `access` to the `len` bytes at `address`, which stay registered meanwhile.
    pub fn with_access<T>(
        &self,
        key: u32,
        address: usize,
        len: usize,
        access: u32,
        operation: impl FnOnce() -> T,
    ) -> Option<T> {
        let regions = self.regions.read();
        let (range, allowed) = regions.get(&key)?;
        (range.contains(&address) && len <= range.end - address && allowed & access == access).then(operation)
    }
}
