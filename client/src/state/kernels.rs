//! Kernels: their parameter layouts, the launches that the driver has accepted, and their attribute values.
//!
//! One kernel can have several handles (a `CUkernel`, and a `CUfunction` in each context), which form a *family*.
//! Changing an attribute through any of them invalidates what is cached for all.

use std::num::NonZeroUsize;

use lru::LruCache;
use outboard_calls::{
    Function,
    types::{Context, Device, Enum, KernelInfo, Parameter},
};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::error::CudaResult;

/// Bounds the memory used by an application whose launches all differ.
const MAX_VALIDATED_LAUNCHES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Everything that determines whether the driver accepts a launch of one kernel, except the grid size limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaunchKey {
    pub context: Context,
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// A digest of the launch attributes and of the way the parameters were passed.
    pub options_digest: u64,
}

pub struct Kernel {
    pub family: u64,
    pub parameters: Box<[Parameter]>,
    /// The end offset of the last parameter.
    pub parameter_bytes: usize,
    /// The cluster size that the kernel requires, or zeros.
    pub cluster: [u32; 3],
    /// The registry's epoch before the worker was asked for this information.
    pub epoch: u64,
    validated_launches: LruCache<LaunchKey, (), FxBuildHasher>,
}

impl Kernel {
    pub fn new(info: KernelInfo, parameters: Vec<Parameter>, epoch: u64) -> Self {
        let parameter_bytes = parameters.iter().map(|parameter| parameter.offset + parameter.size).max().unwrap_or(0);
        // `with_hasher` would preallocate the full capacity for every kernel.
        let mut validated_launches = LruCache::unbounded_with_hasher(FxBuildHasher);
        validated_launches.resize(MAX_VALIDATED_LAUNCHES);
        let KernelInfo { family, cluster, .. } = info;
        Self { family, parameters: parameters.into(), parameter_bytes, cluster, epoch, validated_launches }
    }

    /// Whether the driver has accepted a launch with `key`, so that another can be posted.
    #[inline]
    pub fn is_launch_validated(&self, key: &LaunchKey) -> bool {
        self.validated_launches.contains(key)
    }
}

/// Identifies one settable attribute, as set through one handle with one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttributeKey {
    pub function: Function,
    pub call_id: u16,
    pub attribute: Enum,
    pub device: Device,
}

#[derive(Default)]
struct Family {
    /// The value last set for each attribute. Libraries set the same value again before every launch.
    attribute_values: FxHashMap<AttributeKey, i64>,
    /// The number of attribute changes that have started and not finished.
    pending_changes: usize,
    /// Pending changes overlapped, so the order in which the driver applied them is unknown.
    has_concurrent_changes: bool,
    modified_epoch: u64,
}

#[derive(Default)]
struct KernelTable {
    kernels: FxHashMap<Function, Kernel>,
    families: FxHashMap<u64, Family>,
    /// The family of each handle that has an entry in `Family::attribute_values`.
    family_of: FxHashMap<Function, u64>,
    /// Incremented by every change to any kernel.
    epoch: u64,
    cleared_epoch: u64,
}

#[derive(Default)]
pub struct KernelRegistry(RwLock<KernelTable>);

impl KernelRegistry {
    pub fn epoch(&self) -> u64 {
        self.0.read().epoch
    }

    /// Returns the kernel `function` under the read lock. The caller must not wait for the worker while it holds that.
    #[inline]
    pub fn get(&self, function: Function) -> Option<MappedRwLockReadGuard<'_, Kernel>> {
        RwLockReadGuard::try_map(self.0.read(), |table| table.kernels.get(&function)).ok()
    }

    /// Stores `kernel`, unless its family was modified after `kernel.epoch`, which makes the information stale.
    pub fn insert(&self, function: Function, kernel: Kernel) {
        let mut table = self.0.write();
        let modified_epoch = table.families.get(&kernel.family).map_or(0, |family| family.modified_epoch);
        if kernel.epoch >= modified_epoch.max(table.cleared_epoch) {
            table.kernels.entry(function).or_insert(kernel);
        }
    }

    /// Records that the driver accepted a launch, unless the kernel was modified since the launch read `kernel_epoch`.
    pub fn mark_launch_validated(&self, function: Function, kernel_epoch: u64, key: LaunchKey) {
        if let Some(kernel) = self.0.write().kernels.get_mut(&function).filter(|kernel| kernel.epoch == kernel_epoch) {
            kernel.validated_launches.put(key, ());
        }
    }

    /// Whether the attribute `key` is known to have `value` in the driver.
    pub fn has_attribute_value(&self, key: &AttributeKey, value: i64) -> bool {
        let table = self.0.read();
        let family = table.family_of.get(&key.function).and_then(|family| table.families.get(family));
        family.and_then(|family| family.attribute_values.get(key)) == Some(&value)
    }

    /// Runs `set_attribute`, which sets `key` to `value` in the driver, with no lock held. Returns the handles whose
    /// information was removed. The value is cached only if no other change to `family_id` overlapped with this one.
    pub fn change_attribute(
        &self,
        family_id: u64,
        key: AttributeKey,
        value: i64,
        set_attribute: impl FnOnce() -> CudaResult,
    ) -> CudaResult<Vec<Function>> {
        let mut table = self.0.write();
        let family = table.families.entry(family_id).or_default();
        family.has_concurrent_changes = family.pending_changes > 0;
        family.pending_changes += 1;
        // Another handle of the family, or another call, may name the same attribute.
        family.attribute_values.retain(|other, old_value| other.attribute != key.attribute || *old_value == value);

        let result = RwLockWriteGuard::unlocked(&mut table, set_attribute);

        let KernelTable { kernels, families, family_of, epoch, .. } = &mut *table;
        let family = families.entry(family_id).or_default();
        family.pending_changes -= 1;
        result?;
        if !family.has_concurrent_changes {
            family.attribute_values.insert(key, value);
            family_of.insert(key.function, family_id);
        }
        *epoch += 1;
        family.modified_epoch = *epoch;
        Ok(kernels.extract_if(|_, kernel| kernel.family == family_id).map(|(function, _)| function).collect())
    }

    /// Removes all kernels, for when the driver may reuse some of their handles.
    pub fn clear(&self) {
        let mut table = self.0.write();
        table.epoch += 1;
        table.cleared_epoch = table.epoch;
        table.kernels.clear();
        table.family_of.clear();
        table.families.retain(|_, family| {
            family.attribute_values.clear();
            family.has_concurrent_changes = true;
            family.pending_changes > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use outboard_calls::Status;

    use super::*;

    const FAMILY: u64 = 5;
    const FUNCTION: Function = Function(0x100);
    const KEY: AttributeKey = AttributeKey { function: FUNCTION, call_id: 404, attribute: 8, device: 0 };

    fn create_kernel(family: u64, epoch: u64) -> Kernel {
        Kernel::new(KernelInfo { family, ..KernelInfo::default() }, Vec::new(), epoch)
    }

    fn set_value(registry: &KernelRegistry, key: AttributeKey, value: i64) -> Vec<Function> {
        registry.change_attribute(FAMILY, key, value, || Ok(())).unwrap()
    }

    #[test]
    fn attribute_value_is_cached() {
        let registry = KernelRegistry::default();
        set_value(&registry, KEY, 1);
        assert!(registry.has_attribute_value(&KEY, 1));
        assert!(!registry.has_attribute_value(&KEY, 2));
    }

    #[test]
    fn rejected_value_is_not_cached() {
        let registry = KernelRegistry::default();
        assert!(registry.change_attribute(FAMILY, KEY, 1, || Err(Status::INVALID_VALUE)).is_err());
        assert!(!registry.has_attribute_value(&KEY, 1));
    }

    /// The driver applies 1 and then 2, but the thread that set 1 receives its reply last.
    #[test]
    fn concurrent_changes_are_not_cached() {
        let registry = KernelRegistry::default();
        registry.change_attribute(FAMILY, KEY, 1, || Ok(_ = set_value(&registry, KEY, 2))).unwrap();
        assert!(!registry.has_attribute_value(&KEY, 1));
        assert!(!registry.has_attribute_value(&KEY, 2));
        set_value(&registry, KEY, 1);
        assert!(registry.has_attribute_value(&KEY, 1));
    }

    #[test]
    fn old_value_is_not_reported_during_a_change() {
        let registry = KernelRegistry::default();
        set_value(&registry, KEY, 1);
        registry
            .change_attribute(FAMILY, KEY, 2, || {
                assert!(!registry.has_attribute_value(&KEY, 1));
                Ok(())
            })
            .unwrap();
    }

    #[test]
    fn change_through_another_handle_invalidates_the_value() {
        let registry = KernelRegistry::default();
        set_value(&registry, KEY, 1);
        set_value(&registry, AttributeKey { function: Function(0x200), ..KEY }, 2);
        assert!(!registry.has_attribute_value(&KEY, 1));
    }

    #[test]
    fn change_during_an_unload_is_not_cached() {
        let registry = KernelRegistry::default();
        registry
            .change_attribute(FAMILY, KEY, 1, || {
                registry.clear();
                Ok(())
            })
            .unwrap();
        assert!(!registry.has_attribute_value(&KEY, 1));
    }

    #[test]
    fn change_removes_only_its_family() {
        let registry = KernelRegistry::default();
        registry.insert(FUNCTION, create_kernel(FAMILY, 0));
        registry.insert(Function(0x200), create_kernel(FAMILY + 1, 0));
        assert_eq!(set_value(&registry, KEY, 1), [FUNCTION]);
    }

    #[test]
    fn information_fetched_before_a_change_is_dropped() {
        let registry = KernelRegistry::default();
        let stale = create_kernel(FAMILY, registry.epoch());
        set_value(&registry, KEY, 1);
        registry.insert(FUNCTION, stale);
        assert!(registry.get(FUNCTION).is_none());
    }

    #[test]
    fn launch_accepted_before_a_change_is_not_validated() {
        let (registry, key) = (KernelRegistry::default(), LaunchKey::default());
        let old_epoch = registry.epoch();
        set_value(&registry, KEY, 1);
        registry.insert(FUNCTION, create_kernel(FAMILY, registry.epoch()));
        for (epoch, expected) in [(old_epoch, false), (registry.epoch(), true)] {
            registry.mark_launch_validated(FUNCTION, epoch, key);
            assert_eq!(registry.get(FUNCTION).unwrap().is_launch_validated(&key), expected);
        }
    }
}
