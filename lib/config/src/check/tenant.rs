//! The rules for `[[tenant]]` tables.

use std::collections::HashSet;

use super::checker::Checker;
use crate::schema::Config;

pub(super) fn validate_tenants(checker: &mut Checker, config: &Config) {
    let vm_names: HashSet<_> = config.vms.iter().map(|vm| &vm.name).collect();
    for (index, tenant) in config.tenants.iter().enumerate() {
        let (name, path) = (&tenant.name, format!("tenant.{index}.name"));
        checker.check_unique(&path, format!("the tenant {name}"));
        if vm_names.contains(name) {
            checker.report(&path, format!("{name} is a VM, which gets exactly its `gpus`; use another name"));
        }
        for (vm_index, vm) in tenant.vms.iter().enumerate().filter(|(_, vm)| !vm_names.contains(vm)) {
            let message = format!("there is no VM {vm}; add it, or remove it from this list");
            checker.report_missing(&format!("tenant.{index}.vms.{vm_index}"), message);
        }
        if let Some(seconds) = tenant.max_lease_seconds {
            checker.check_range(&format!("tenant.{index}.max_lease_seconds"), seconds, 1..=u32::MAX);
        }
    }
}
