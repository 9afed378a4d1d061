//! Memsets.

use super::stream::{Completion, LEGACY_STREAM, submit_operation};
use crate::abi::{Address, Handle};
use crate::error::*;
use crate::queue::Work;
use crate::state::*;

/// # Safety
/// `start` is aligned and writable for `count` values.
unsafe fn fill_row<T: Copy>(start: Address, count: usize, value: T) {
    // SAFETY: guaranteed by the caller.
    unsafe { std::slice::from_raw_parts_mut(start as *mut T, count) }.fill(value);
}

pub fn build_memset_operation(driver: &Driver, parameters: MemsetParameters) -> Result<Operation> {
    let MemsetParameters { start, pitch, value, element_bytes, width, rows } = parameters;
    let (element_bytes, [byte_0, byte_1, ..]) = (element_bytes as usize, value.to_le_bytes());
    let row_bytes = width.saturating_mul(element_bytes);
    require(matches!(element_bytes, 1 | 2 | 4) && width != 0 && rows != 0, INVALID_VALUE)?;
    require(start.is_multiple_of(element_bytes), INVALID_VALUE)?;
    require(rows == 1 || (pitch >= row_bytes && pitch.is_multiple_of(element_bytes)), INVALID_VALUE)?;
    driver.check_range(start, (rows - 1).saturating_mul(pitch).saturating_add(row_bytes))?;
    let work = Work::new(move |_| {
        for row_start in (0..rows).map(|row| start + row * pitch) {
            // SAFETY: the row is aligned and lies in an allocation, which must outlive the work.
            unsafe {
                match element_bytes {
                    1 => fill_row(row_start, width, byte_0),
                    2 => fill_row(row_start, width, u16::from_le_bytes([byte_0, byte_1])),
                    _ => fill_row(row_start, width, value),
                }
            }
        }
        Ok(())
    });
    Ok(Operation::Memset(parameters, work))
}

/// Sets `width` elements in each of `rows` rows. `stream` is `None` for the calls without `Async` in their name.
fn submit_memset<T: Into<u32>>(
    start: Address,
    pitch: usize,
    value: T,
    [width, rows]: [usize; 2],
    stream: Option<Handle>,
) -> Status {
    let mut driver = lock_driver()?;
    let resolved_stream = driver.resolve_stream(stream.unwrap_or(LEGACY_STREAM))?;
    if width == 0 || rows == 0 {
        return Ok(());
    }
    let (value, element_bytes) = (value.into(), size_of::<T>().try_into().or(Err(INVALID_VALUE))?);
    let operation =
        build_memset_operation(&driver, MemsetParameters { start, pitch, value, element_bytes, width, rows })?;
    let is_synchronous = stream.is_none() && driver.check_range(start, 1)?.is_host();
    let completion = if is_synchronous { Completion::Synchronous } else { Completion::Asynchronous };
    submit_operation(driver, resolved_stream, operation, completion)
}

macro_rules! memsets {
    ($($element:ty: $linear:ident, $linear_async:ident, $pitched:ident, $pitched_async:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $linear(start: Address, value: $element, count: usize) -> Status {
            submit_memset(start, 0, value, [count, 1], None)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $linear_async(start: Address, value: $element, count: usize, stream: Handle) -> Status {
            submit_memset(start, 0, value, [count, 1], Some(stream))
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $pitched(start: Address, pitch: usize, value: $element, width: usize, rows: usize) -> Status {
            submit_memset(start, pitch, value, [width, rows], None)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $pitched_async(
            start: Address, pitch: usize, value: $element, width: usize, rows: usize, stream: Handle,
        ) -> Status {
            submit_memset(start, pitch, value, [width, rows], Some(stream))
        }
    )*};
}

memsets! {
    u8: cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8_v2, cuMemsetD2D8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16_v2, cuMemsetD2D16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32_v2, cuMemsetD2D32Async;
}
