//! Hooks that make linear allocations and the program's own physical memory movable.

use std::time::Duration;

use outboard_calls::table::{prelude::*, *};

use super::get_swap;
use crate::{
    dispatch::hook_table::HookTable,
    driver::{
        self,
        virtual_memory::{LOCATION_DEVICE, Properties},
    },
    error::CudaResult,
    services::{Services, quota::sizes::BLOCK_BYTES, swap::inventory::Mapping},
};

const PITCH_ALIGNMENT: usize = 512;

/// Smaller allocations share blocks, so they stay with the driver and are fixed.
pub fn is_movable_size(size: usize) -> bool {
    size as u64 > BLOCK_BYTES / 2
}

/// Returns the error with which the driver rejects an allocation or a free during a capture. The request is too large
/// to succeed.
fn check_capture_rules(services: &Services) -> CudaResult {
    // SAFETY: `address` is the only pointer.
    let allocate = || unsafe { driver::query(|address| cuMemAlloc_v2 { address, size: 1 << 46 }) };
    match services.throttle.is_capturing().then(allocate) {
        Some(Err(status)) if status != Status::OUT_OF_MEMORY => Err(status),
        _ => Ok(()),
    }
}

fn allocate_linear(services: &Services, size: usize) -> CudaResult<Address> {
    check_capture_rules(services)?;
    get_swap(services).allocator.allocate_linear(size)
}

/// Returns `None` unless `address` is a movable linear allocation.
pub fn free_linear(services: &Services, address: Address) -> Option<CudaResult> {
    let allocator = &get_swap(services).allocator;
    allocator.inventory.lock().linear.get(&address)?;
    if let Err(status) = check_capture_rules(services) {
        return Some(Err(status));
    }
    allocator.remove_linear(address)?.ipc_key.inspect(|&key| _ = services.broker.revoke_fd(key));
    Some(if services.throttle.is_capturing() { Ok(()) } else { allocator.free_deferred() })
}

pub fn register_hooks(hooks: &mut HookTable) {
    register_linear_memory_hooks(hooks);
    register_physical_memory_hooks(hooks);
}

fn register_linear_memory_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.wrap(|services, call: cuMemAlloc_v2, inner| {
            if !is_movable_size(call.size) || call.address.0.is_null() {
                return inner(call);
            }
            call.address.write(allocate_linear(services, call.size)?)
        });
        hooks.wrap(|services, call: cuMemAllocPitch_v2, inner| {
            let is_valid = matches!(call.element, 4 | 8 | 16) && !call.address.0.is_null() && !call.pitch.0.is_null();
            let pitch = call.width.checked_next_multiple_of(PITCH_ALIGNMENT).unwrap_or(0);
            match pitch.checked_mul(call.height) {
                Some(size) if is_valid && is_movable_size(size) => {
                    call.address.write(allocate_linear(services, size)?).and(call.pitch.write(pitch))
                }
                _ => inner(call),
            }
        });
        hooks.wrap(|services, call: cuMemFree_v2, inner| {
            let pools = &get_swap(services).pools;
            if pools.contains(call.address) {
                // The program has ensured that all uses of a pool's allocation are complete.
                pools.free_now(call.address);
                return Ok(());
            }
            free_linear(services, call.address).unwrap_or_else(|| inner(call))
        });
        hooks.wrap(|services, call: cuIpcGetMemHandle, inner| {
            let exported = get_swap(services).allocator.export_linear(call.address, &services.broker);
            exported.map_or_else(
                || inner(call),
                |allocation| call.handle.write(services.tenant.mask_ipc_handle(allocation?.to_handle())),
            )
        });
        hooks.wrap(|services, call: cuMemGetInfo_v2, inner| {
            get_swap(services).pools.apply_release_thresholds();
            get_swap(services).allocator.release_freed_memory(Duration::ZERO);
            inner(call)?;
            // Memory that other swappable leases occupy is available too.
            if let Some(usage) = services.quota.limiter.measure_usage(driver::get_current_device()?)? {
                call.free.write_if_non_null(usage.free_bytes().try_into().unwrap_or(usize::MAX));
            }
            Ok(())
        });
    }
}

fn register_physical_memory_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives. Properties are read as integers.
    unsafe {
        hooks.wrap(|services, call: cuMemCreate, inner| {
            let properties = In(call.properties.0.cast::<Properties>()).read()?;
            let is_plain = properties.location == Location { kind: LOCATION_DEVICE, id: 0 } && properties.usage == 0;
            if !is_plain || call.flags != 0 || call.handle.0.is_null() {
                return inner(call);
            }
            call.handle.write(get_swap(services).allocator.create_physical(call.size, properties, true)?.0)
        });
        hooks.wrap(|services, call: cuMemRelease, inner| {
            get_swap(services).allocator.release_reference(call.handle).unwrap_or_else(|| inner(call))
        });
        hooks.wrap(|services, call: cuMemRetainAllocationHandle, inner| {
            let retained = get_swap(services).allocator.retain_by_address(call.address);
            retained.map_or_else(|| inner(call), |handle| call.handle.write(handle?))
        });
        hooks.wrap(|services, call: cuMemGetAllocationPropertiesFromHandle, inner| {
            let handle = get_swap(services).allocator.to_driver_handle(call.handle);
            inner(cuMemGetAllocationPropertiesFromHandle { handle, ..call })
        });
        hooks.wrap(|services, call: cuMemExportToShareableHandle, inner| {
            inner(cuMemExportToShareableHandle {
                handle: get_swap(services).allocator.prepare_export(call.handle)?,
                ..call
            })
        });
        hooks.wrap(|services, call @ cuMemMap { address, size, offset, handle, .. }, inner| {
            let allocator = &get_swap(services).allocator;
            inner(cuMemMap { handle: allocator.to_driver_handle(handle), ..call })?;
            allocator.inventory.lock().add_mapping(address, Mapping { handle, size, offset });
            Ok(())
        });
        hooks.wrap(|services, call: cuMemUnmap, inner| {
            let (allocator, addresses) =
                (&get_swap(services).allocator, call.address..call.address.saturating_add(call.size));
            let inventory = allocator.inventory.lock();
            if inventory
                .mappings
                .range(addresses.clone())
                .any(|(_, mapping)| !inventory.physical[&mapping.handle].is_visible)
            {
                return Err(Status::INVALID_VALUE);
            }
            drop(inventory);
            inner(call).map(|()| allocator.remove_mappings(addresses))
        });
        hooks.wrap(|services, call: cuMemSetAccess, inner| {
            inner(call)?;
            if let Some(&[.., flags]) =
                call.access.slice(call.count)?.iter().rfind(|[kind, ..]| *kind == LOCATION_DEVICE)
            {
                get_swap(services).allocator.inventory.lock().set_access(call.address..call.address + call.size, flags);
            }
            Ok(())
        });
    }
}
