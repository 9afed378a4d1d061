//! Pointer attributes.

use crate::abi::{Address, In, Out};
use crate::error::*;
use crate::state::*;

const HOST_POINTER: u32 = 4;

enum AttributeValue {
    Int32(i32),
    Int64(usize),
}

impl AttributeValue {
    fn write(self, out: Out<u8>) -> Status {
        match self {
            Self::Int32(value) => out.set_slice(&value.to_ne_bytes()),
            Self::Int64(value) => out.set_slice(&value.to_ne_bytes()),
        }
    }
}

/// Returns a `CUpointer_attribute`, or its default if `allocation` is `None`.
fn get_pointer_attribute(attribute: u32, address: Address, allocation: Option<&Allocation>) -> Result<AttributeValue> {
    use AttributeValue::{Int32, Int64};
    let get_int64 = |field: &dyn Fn(&Allocation) -> usize| Int64(allocation.map_or(0, field));
    let get_int32 = |field: fn(&Allocation) -> i32| Int32(allocation.map_or(0, field));
    let is_device_memory = allocation.is_some_and(|allocation| allocation.kind == MemoryKind::Device);
    let origin = allocation.map(|allocation| &allocation.origin);
    Ok(match attribute {
        1 => get_int64(&|allocation| allocation.context),
        2 => get_int32(|allocation| if allocation.is_host() { 1 } else { 2 }), // memory type
        3 => get_int64(&|_| address),                                          // device pointer
        HOST_POINTER => Int64(if is_device_memory { 0 } else { address }),
        6 | 15 => Int32(0), // synchronous operations, RDMA
        7 | 20 => get_int64(&|allocation| allocation.id),
        8 => get_int32(|allocation| (allocation.kind == MemoryKind::Managed).into()),
        9 => Int32(allocation.map_or(-2, |allocation| allocation.device)), // -2 is CU_DEVICE_INVALID
        10 => Int32((is_device_memory && allocation.is_some_and(Allocation::is_direct)).into()), // legacy IPC
        11 | 19 => get_int64(&|allocation| allocation.start),
        12 | 18 => get_int64(&|allocation| allocation.bytes),
        13 => get_int32(|_| 1), // mapped
        14 => match origin {
            Some(Origin::Mapping { memory, .. }) => Int64(memory.properties.handle_types as usize),
            _ => Int64(0),
        },
        16 => get_int32(|_| ACCESS_READ_WRITE.cast_signed()),
        17 => Int64(if let Some(Origin::Pool(charge)) = origin { charge.pool } else { 0 }),
        _ => return Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttribute(out: Out<u8>, attribute: u32, address: Address) -> Status {
    let driver = lock_driver()?;
    let allocation = driver.find_allocation(address).ok_or(INVALID_VALUE)?;
    require(attribute != HOST_POINTER || allocation.kind != MemoryKind::Device, INVALID_VALUE)?;
    get_pointer_attribute(attribute, address, Some(allocation))?.write(out)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: In<u32>,
    outputs: In<Address>,
    address: Address,
) -> Status {
    let driver = lock_driver()?;
    (0..count as usize).try_for_each(|index| {
        get_pointer_attribute(attributes.get(index)?, address, driver.find_allocation(address))?
            .write(Out::from_address(outputs.get(index)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAddressRange_v2(start: Out<Address>, bytes: Out<usize>, address: Address) -> Status {
    let mut driver = lock_driver()?;
    driver.get_current_context()?;
    let allocation = driver.find_allocation(address).ok_or(NOT_FOUND)?;
    start.set_if_non_null(allocation.start);
    bytes.set_if_non_null(allocation.bytes);
    Ok(())
}
