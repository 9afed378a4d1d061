//! Copies. Every variant is converted to a 3D copy, so the rules for ordering and blocking are implemented once.

use super::stream::{Completion, LEGACY_STREAM, submit_operation};
use crate::abi::{Address, Handle, In};
use crate::error::*;
use crate::queue::Work;
use crate::state::*;

// The values of `CUmemorytype`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const ARRAY: u32 = 3;
const UNIFIED: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Residency {
    Device,
    Pinned,
    Pageable,
}

/// The layout of one endpoint of a copy.
#[derive(Clone, Copy)]
struct Region {
    start: Address,
    row_pitch: usize,
    layer_pitch: usize,
}

impl Region {
    fn iter_rows(self, [_, rows, layers]: Extent) -> impl Iterator<Item = Address> {
        (0..layers).flat_map(move |z| (0..rows).map(move |y| self.start + z * self.layer_pitch + y * self.row_pitch))
    }
}

/// Validates an endpoint for a copy of `extent`, which is not empty.
fn resolve_endpoint(driver: &Driver, endpoint: &CopyEndpoint3D, extent: Extent) -> Result<(Region, Residency)> {
    let (CopyEndpoint3D { origin: [x, y, z], memory, pitch: row_pitch, rows_per_layer, .. }, [width, rows, layers]) =
        (*endpoint, extent);
    let base = match memory.memory_type {
        HOST => memory.host,
        DEVICE | UNIFIED => memory.device,
        ARRAY => return Err(NOT_SUPPORTED),
        _ => return Err(INVALID_VALUE),
    };
    let layer_pitch = row_pitch.saturating_mul(rows_per_layer);
    let offsets = [x, y.saturating_mul(row_pitch), z.saturating_mul(layer_pitch)];
    let start = offsets.into_iter().try_fold(base, usize::checked_add).ok_or(INVALID_VALUE)?;
    require(start != 0 && (rows == 1 || row_pitch >= width) && (layers == 1 || rows_per_layer >= rows), INVALID_VALUE)?;
    let region = Region { start, row_pitch, layer_pitch };
    if memory.memory_type != DEVICE && driver.find_allocation(start).is_none() {
        return Ok((region, Residency::Pageable));
    }
    let span = (layers - 1)
        .saturating_mul(layer_pitch)
        .saturating_add((rows - 1).saturating_mul(row_pitch))
        .saturating_add(width);
    Ok((region, if driver.check_range(start, span)?.is_host() { Residency::Pinned } else { Residency::Device }))
}

fn copy_rows(destination: Region, source: Region, extent: Extent) {
    for (to, from) in destination.iter_rows(extent).zip(source.iter_rows(extent)) {
        // SAFETY: each region lies in an allocation that outlives the copy, or in the caller's host memory.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, extent[0]) };
    }
}

fn create_direct_work(destination: Region, source: Region, extent: Extent) -> Work {
    Work::new(move |_| {
        copy_rows(destination, source, extent);
        Ok(())
    })
}

/// Reads the source immediately, and writes the destination in stream order.
fn create_staged_work(destination: Region, source: Region, extent: Extent) -> Work {
    let [width, rows, layers] = extent;
    let to_packed_region = move |start| Region { start, row_pitch: width, layer_pitch: width * rows };
    let mut buffer = vec![0u8; width * rows * layers];
    copy_rows(to_packed_region(buffer.as_mut_ptr() as Address), source, extent);
    Work::new(move |_| {
        copy_rows(destination, to_packed_region(buffer.as_ptr() as Address), extent);
        Ok(())
    })
}

/// Builds the operation of a graph node, which reads its source at every launch.
pub fn build_copy_operation(driver: &mut Driver, parameters: In<Copy3D>) -> Result<Operation> {
    let copy = parameters.read()?;
    require(!copy.extent.contains(&0), INVALID_VALUE)?;
    let (destination, _) = resolve_endpoint(driver, &copy.destination, copy.extent)?;
    let (source, _) = resolve_endpoint(driver, &copy.source, copy.extent)?;
    Ok(Operation::Copy(copy.into(), create_direct_work(destination, source, copy.extent)))
}

/// `stream` is `None` for the calls without `Async` in their name.
fn submit_copy(copy: Copy3D, stream: Option<Handle>) -> Status {
    let mut driver = lock_driver()?;
    let resolved_stream = driver.resolve_stream(stream.unwrap_or(LEGACY_STREAM))?;
    if copy.extent.contains(&0) {
        return Ok(());
    }
    let (destination, destination_residency) = resolve_endpoint(&driver, &copy.destination, copy.extent)?;
    let (source, source_residency) = resolve_endpoint(&driver, &copy.source, copy.extent)?;
    let completion = match (destination_residency, source_residency) {
        (Residency::Device, Residency::Device) => Completion::Asynchronous,
        (Residency::Device, _) | (Residency::Pinned, Residency::Device) if stream.is_some() => Completion::Asynchronous,
        _ => Completion::Synchronous,
    };
    let must_stage = source_residency == Residency::Pageable
        && completion == Completion::Asynchronous
        && driver.get_captured_graph(resolved_stream).is_none();
    drop(driver);
    let work = if must_stage { create_staged_work } else { create_direct_work }(destination, source, copy.extent);
    submit_operation(lock_driver()?, resolved_stream, Operation::Copy(copy.into(), work), completion)
}

/// Each endpoint is a `CUmemorytype` and an address.
fn submit_linear_copy(
    destination: (u32, Address),
    source: (u32, Address),
    bytes: usize,
    stream: Option<Handle>,
) -> Status {
    let [destination, source] = [destination, source].map(|(memory_type, address)| {
        let (host, device) = if memory_type == HOST { (address, 0) } else { (0, address) };
        CopyEndpoint3D { memory: CopyMemory { memory_type, host, device, array: 0 }, ..CopyEndpoint3D::default() }
    });
    submit_copy(Copy3D { source, destination, extent: [bytes, 1, 1] }, stream)
}

macro_rules! linear_copies {
    ($($synchronous:ident, $asynchronous:ident: $destination_type:ident <- $source_type:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $synchronous(to: Address, from: Address, bytes: usize) -> Status {
            submit_linear_copy(($destination_type, to), ($source_type, from), bytes, None)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $asynchronous(to: Address, from: Address, bytes: usize, stream: Handle) -> Status {
            submit_linear_copy(($destination_type, to), ($source_type, from), bytes, Some(stream))
        }
    )*};
}

linear_copies! {
    cuMemcpy, cuMemcpyAsync: UNIFIED <- UNIFIED;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: DEVICE <- HOST;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: HOST <- DEVICE;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: DEVICE <- DEVICE;
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyPeer(to: Address, _: Handle, from: Address, _: Handle, bytes: usize) -> Status {
    submit_linear_copy((DEVICE, to), (DEVICE, from), bytes, None)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyPeerAsync(
    to: Address,
    _: Handle,
    from: Address,
    _: Handle,
    bytes: usize,
    stream: Handle,
) -> Status {
    submit_linear_copy((DEVICE, to), (DEVICE, from), bytes, Some(stream))
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CopyEndpoint2D {
    x: usize,
    y: usize,
    memory: CopyMemory,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Copy2D {
    source: CopyEndpoint2D,
    destination: CopyEndpoint2D,
    width: usize,
    rows: usize,
}

impl From<Copy2D> for Copy3D {
    fn from(copy: Copy2D) -> Self {
        let [source, destination] = [copy.source, copy.destination].map(|CopyEndpoint2D { x, y, memory, pitch }| {
            CopyEndpoint3D { origin: [x, y, 0], memory, pitch, ..CopyEndpoint3D::default() }
        });
        Self { source, destination, extent: [copy.width, copy.rows, 1] }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy2D_v2(copy: In<Copy2D>) -> Status {
    submit_copy(copy.read()?.into(), None)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy2DUnaligned_v2(copy: In<Copy2D>) -> Status {
    submit_copy(copy.read()?.into(), None)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy2DAsync_v2(copy: In<Copy2D>, stream: Handle) -> Status {
    submit_copy(copy.read()?.into(), Some(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy3D_v2(copy: In<Copy3D>) -> Status {
    submit_copy(copy.read()?, None)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy3DAsync_v2(copy: In<Copy3D>, stream: Handle) -> Status {
    submit_copy(copy.read()?, Some(stream))
}
