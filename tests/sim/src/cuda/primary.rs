//! Each device's primary context.

use super::context::{CONTEXT_FLAG_MASK, destroy_context};
use crate::abi::{Handle, Out};
use crate::error::*;
use crate::state::*;

impl Driver {
    fn get_primary_context(&mut self, device: i32) -> &mut PrimaryContext {
        self.primary_contexts.entry(device).or_default()
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    check_device(device)?.check_health(DEVICE_UNAVAILABLE)?;
    let mut driver = lock_driver_for_device(device)?;
    context.set(get_primary_context_handle(device))?;
    if !driver.contexts.contains_key(&get_primary_context_handle(device)) {
        let flags = driver.get_primary_context(device).flags;
        driver.create_context(get_primary_context_handle(device), device, flags)?;
    }
    driver.get_primary_context(device).retain_count += 1;
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    let mut driver = lock_driver_for_device(device)?;
    let retain_count = &mut driver.get_primary_context(device).retain_count;
    *retain_count = retain_count.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    if *retain_count == 0 {
        destroy_context(driver, get_primary_context_handle(device));
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxReset_v2(device: i32) -> Status {
    let mut driver = lock_driver_for_device(device)?;
    driver.get_primary_context(device).flags = 0;
    destroy_context(driver, get_primary_context_handle(device));
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) -> Status {
    let mut driver = lock_driver_for_device(device)?;
    require(flags & !CONTEXT_FLAG_MASK == 0, INVALID_VALUE)?;
    driver.get_primary_context(device).flags = flags;
    if let Ok(context) = driver.get_context(get_primary_context_handle(device)) {
        context.flags = flags;
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, is_active: Out<i32>) -> Status {
    let mut driver = lock_driver_for_device(device)?;
    flags.set(driver.get_primary_context(device).flags)?;
    is_active.set(driver.contexts.contains_key(&get_primary_context_handle(device)).into())
}

/// The undocumented table through which the runtime obtains the primary context's handle.
#[repr(C)]
pub struct RuntimeTable {
    bytes: usize,
    leading_slots: usize,
    query_primary_context: extern "C" fn(Out<Handle>, i32) -> Status,
    trailing_slots: [usize; 10],
}

static RUNTIME_TABLE: RuntimeTable =
    RuntimeTable { bytes: size_of::<RuntimeTable>(), leading_slots: 0, query_primary_context, trailing_slots: [0; 10] };

extern "C" fn query_primary_context(context: Out<Handle>, device: i32) -> Status {
    check_device(device)?;
    context.set(get_primary_context_handle(device))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetExportTable(table: Out<*const RuntimeTable>, id: Option<&[u8; 16]>) -> Status {
    let id = u128::from_be_bytes(*id.ok_or(INVALID_VALUE)?);
    require(id == 0x6bd5fb6c_5bf4e74a_8987d939_12fd9df9, NOT_FOUND)?;
    table.set(&raw const RUNTIME_TABLE)
}
