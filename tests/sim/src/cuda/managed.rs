//! Hints for managed memory. Nothing migrates here, so hints are only validated, stored and reported.

use std::ops::Range;

use crate::abi::{Address, Handle, In, Out};
use crate::error::*;
use crate::machine::VISIBLE_DEVICES;
use crate::queue::Work;
use crate::shared_memory::PAGE_BYTES;
use crate::state::*;

/// `CU_DEVICE_CPU`.
const CPU_DEVICE: i32 = -1;
/// `CU_DEVICE_INVALID`.
const INVALID_DEVICE_ID: i32 = -2;

fn to_device_id(location: Location) -> i32 {
    if location.is_host() { CPU_DEVICE } else { location.id }
}

impl Driver {
    /// Returns the hints of the managed allocation that contains the range, and the range rounded out to pages.
    fn get_hints(&mut self, start: Address, bytes: usize) -> Result<(&mut Vec<Hint>, Range<Address>)> {
        let allocation = self.check_range(start, bytes)?;
        require(bytes != 0 && allocation.kind == MemoryKind::Managed, INVALID_VALUE)?;
        let (base, pages) =
            (allocation.start, start / PAGE_BYTES * PAGE_BYTES..(start + bytes).next_multiple_of(PAGE_BYTES));
        Ok((&mut self.allocations.get_mut(&base).ok_or(INVALID_VALUE)?.hints, pages))
    }

    fn set_hint(&mut self, start: Address, bytes: usize, key: HintKey, value: Option<Location>) -> Status {
        let (hints, pages) = self.get_hints(start, bytes)?;
        hints.retain(|hint| hint.key != key || hint.pages.start < pages.start || hint.pages.end > pages.end);
        hints.push(Hint { pages, key, value });
        Ok(())
    }
}

/// Returns the value of `key` if it is set and equal on all `pages`.
fn find_common_value(hints: &[Hint], pages: &Range<Address>, key: HintKey) -> Option<Location> {
    let get_value = |address| hints.iter().rfind(|hint| hint.key == key && hint.pages.contains(&address))?.value;
    let boundaries = hints.iter().flat_map(|hint| [hint.pages.start, hint.pages.end]);
    let first = get_value(pages.start);
    boundaries.filter(|address| pages.contains(address)).all(|address| get_value(address) == first).then_some(first)?
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAdvise_v2(start: Address, bytes: usize, advice: u32, location: Location) -> Status {
    let (key, value) = match advice {
        1 => (HintKey::ReadMostly, Some(Location::default())),
        2 => (HintKey::ReadMostly, None),
        3 => (HintKey::PreferredLocation, Some(location.validate()?)),
        4 => (HintKey::PreferredLocation, None),
        5 | 6 => (HintKey::AccessedBy(to_device_id(location.validate()?)), (advice == 5).then(Location::default)),
        _ => return Err(INVALID_VALUE),
    };
    lock_driver()?.set_hint(start, bytes, key, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPrefetchAsync_v2(
    start: Address,
    bytes: usize,
    to: Location,
    flags: u32,
    stream: Handle,
) -> Status {
    let mut driver = lock_driver()?;
    require(flags == 0, INVALID_VALUE)?;
    driver.enqueue_work(stream, None, Work::keep_alive(()))?;
    driver.set_hint(start, bytes, HintKey::LastPrefetchLocation, Some(to.validate()?))
}

/// `bytes` is 0 or the size of the allocation.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamAttachMemAsync(stream: Handle, start: Address, bytes: usize, flags: u32) -> Status {
    let mut driver = lock_driver()?;
    let allocation = driver.allocations.get(&start).filter(|allocation| allocation.kind == MemoryKind::Managed);
    require([0, allocation.ok_or(INVALID_VALUE)?.bytes].contains(&bytes) && matches!(flags, 1 | 2 | 4), INVALID_VALUE)?;
    driver.enqueue_work(stream, None, Work::keep_alive(())).map(drop)
}

/// `attribute` is a `CUmem_range_attribute`.
fn write_range_attribute(out: Out<i32>, out_bytes: usize, attribute: u32, start: Address, bytes: usize) -> Status {
    const ACCESSED_BY: u32 = 3;
    let mut driver = lock_driver()?;
    let (hints, pages) = driver.get_hints(start, bytes)?;
    let find_value = |key| find_common_value(hints, &pages, key);
    if attribute == ACCESSED_BY {
        require(out_bytes != 0 && out_bytes.is_multiple_of(4), INVALID_VALUE)?;
        let devices = (CPU_DEVICE..).take(VISIBLE_DEVICES.len() + 1);
        let mut ids: Vec<_> = devices.filter(|&device| find_value(HintKey::AccessedBy(device)).is_some()).collect();
        ids.resize(out_bytes / 4, INVALID_DEVICE_ID);
        return out.set_slice(&ids);
    }
    require(out_bytes == 4, INVALID_VALUE)?;
    let key = if matches!(attribute, 2 | 5 | 6) { HintKey::PreferredLocation } else { HintKey::LastPrefetchLocation };
    out.set(match attribute {
        1 => find_value(HintKey::ReadMostly).is_some().into(),
        2 | 4 => find_value(key).map_or(INVALID_DEVICE_ID, to_device_id),
        5 | 7 => find_value(key).unwrap_or_default().kind.cast_signed(),
        6 | 8 => find_value(key).map_or(INVALID_DEVICE_ID, |location| location.id),
        _ => return Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRangeGetAttribute(
    out: Out<i32>,
    out_bytes: usize,
    attribute: u32,
    start: Address,
    bytes: usize,
) -> Status {
    write_range_attribute(out, out_bytes, attribute, start, bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRangeGetAttributes(
    outputs: In<Address>,
    output_sizes: In<usize>,
    attributes: In<u32>,
    count: usize,
    start: Address,
    bytes: usize,
) -> Status {
    (0..count).try_for_each(|index| {
        let out = Out::from_address(outputs.get(index)?);
        write_range_attribute(out, output_sizes.get(index)?, attributes.get(index)?, start, bytes)
    })
}
