//! The ends of 2D and 3D copies.
//!
//! An end in pageable memory is replaced by a tightly packed buffer in the worker, and an end in copy-only memory by the
//! worker's buffer for it. The bytes between rows are never written.

use outboard_calls::{
    Status,
    sys::CUmemorytype,
    types::{CopyEndpoint3D, Enum},
};
use outboard_link::{Direction, TransferRange};

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    memory::staging::STAGING_CHUNK_BYTES,
    rpc::connection,
    transfer::{buffers, location::MemoryKind},
    worker::WorkerConnection,
};

pub const MEMORY_TYPE_HOST: Enum = CUmemorytype::CU_MEMORYTYPE_HOST as Enum;
pub const MEMORY_TYPE_ARRAY: Enum = CUmemorytype::CU_MEMORYTYPE_ARRAY as Enum;
pub const MEMORY_TYPE_UNIFIED: Enum = CUmemorytype::CU_MEMORYTYPE_UNIFIED as Enum;

/// The rows of one end in linear memory.
#[derive(Clone, Copy)]
pub struct RowLayout {
    start: usize,
    pitch: usize,
    slice_pitch: usize,
    /// The width in bytes, the height and the depth. None is 0.
    extent: [usize; 3],
}

/// Returns the address or array handle that `endpoint` refers to, before its offsets are applied.
pub fn get_endpoint_base(endpoint: &CopyEndpoint3D) -> usize {
    match endpoint.kind {
        MEMORY_TYPE_ARRAY => endpoint.array,
        MEMORY_TYPE_HOST => endpoint.host,
        _ => endpoint.device,
    }
}

/// Returns `endpoint`, which is in linear memory, with `base` as its address.
pub fn rebase_endpoint(endpoint: CopyEndpoint3D, base: usize) -> CopyEndpoint3D {
    if endpoint.kind == MEMORY_TYPE_HOST {
        CopyEndpoint3D { host: base, ..endpoint }
    } else {
        CopyEndpoint3D { device: base, ..endpoint }
    }
}

impl RowLayout {
    pub fn new(endpoint: &CopyEndpoint3D, extent @ [width, height, depth]: [usize; 3]) -> CudaResult<Self> {
        let pitch = endpoint.pitch;
        let rows_fit = (height == 1 && depth == 1 || pitch >= width) && (depth == 1 || endpoint.height >= height);
        let slice_pitch = pitch.checked_mul(endpoint.height).filter(|_| rows_fit).ok_or(Status::INVALID_VALUE)?;
        let start = get_endpoint_base(endpoint)
            .wrapping_add(endpoint.x)
            .wrapping_add(endpoint.y.wrapping_mul(pitch))
            .wrapping_add(endpoint.z.wrapping_mul(slice_pitch));
        Ok(Self { start, pitch, slice_pitch, extent })
    }

    fn new_packed(start: usize, extent: [usize; 3]) -> Self {
        Self { start, pitch: extent[0], slice_pitch: extent[0] * extent[1], extent }
    }

    /// The distance from the first byte to the end of the last.
    pub fn span_len(&self) -> usize {
        let [width, height, depth] = self.extent;
        self.slice_pitch
            .saturating_mul(depth - 1)
            .saturating_add(self.pitch.saturating_mul(height - 1))
            .saturating_add(width)
    }

    pub fn packed_len(&self) -> usize {
        self.extent.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    pub fn row_addresses(self) -> impl Iterator<Item = usize> {
        let [_, height, depth] = self.extent;
        (0..depth).flat_map(move |z| (0..height).map(move |y| self.start + z * self.slice_pitch + y * self.pitch))
    }

    /// Copies these rows to `destination`. Both are in this process.
    unsafe fn copy_to(self, destination: Self) {
        for (from, to) in self.row_addresses().zip(destination.row_addresses()) {
            (to as *mut u8).copy_from(from as _, self.extent[0]);
        }
    }
}

/// Rows of the application's that the worker cannot access, and the rows that replace them there.
#[derive(Clone, Copy)]
pub struct StagedRows {
    worker: &'static WorkerConnection,
    local: RowLayout,
    remote: RowLayout,
}

impl StagedRows {
    pub unsafe fn upload(&self) -> CudaResult {
        let Self { worker, local, remote } = *self;
        let mut packed = vec![0u8; local.packed_len()];
        local.copy_to(RowLayout::new_packed(packed.as_mut_ptr() as usize, local.extent));
        worker.memory.scan_upload(packed.as_ptr() as usize, packed.len(), 0)?;
        if remote.span_len() == packed.len() {
            return connection::write_arena(worker.session, remote.start, &packed);
        }
        // The bytes between the worker's rows may belong to a pending download.
        let mut rows = packed.chunks(local.extent[0]).zip(remote.row_addresses());
        rows.try_for_each(|(row, address)| connection::write_arena(worker.session, address, row))
    }

    pub unsafe fn download(&self) -> CudaResult {
        let Self { worker, local, remote } = *self;
        let mut buffer = vec![0u8; remote.span_len()];
        let start = buffer.as_mut_ptr() as usize;
        let range =
            TransferRange { direction: Direction::ToClient, local: start, remote: remote.start, len: buffer.len() };
        connection::transfer_blocking(worker.session, range, None)?;
        RowLayout { start, ..remote }.copy_to(local);
        Ok(())
    }
}

/// One end of a copy, prepared for the worker.
pub struct PreparedEndpoint {
    pub endpoint: CopyEndpoint3D,
    /// The rows that the client must transfer itself.
    pub staged_rows: Option<StagedRows>,
    /// Owns the worker's buffer for pageable memory.
    pub buffer: Option<Box<dyn Send + Sync>>,
    pub is_host: bool,
    /// The driver is certain to accept the end.
    pub is_valid: bool,
}

impl PreparedEndpoint {
    pub fn new(cx: &CallContext, endpoint: CopyEndpoint3D, extent: [usize; 3], is_capturing: bool) -> CudaResult<Self> {
        let unchanged = Self { endpoint, staged_rows: None, buffer: None, is_host: false, is_valid: false };
        if endpoint.kind == MEMORY_TYPE_ARRAY || extent.contains(&0) {
            return Ok(unchanged);
        }
        let local = RowLayout::new(&endpoint, extent)?;
        cx.require_context()?;
        let may_be_host =
            [MEMORY_TYPE_HOST, MEMORY_TYPE_UNIFIED].contains(&endpoint.kind) && get_endpoint_base(&endpoint) != 0;
        let kind = if is_capturing && may_be_host {
            MemoryKind::classify_for_graph(cx, local.start, local.span_len())
        } else {
            MemoryKind::classify(cx, local.start, local.span_len(), may_be_host)
        };
        let (remote, buffer) = match kind? {
            MemoryKind::Remote { address, is_valid, is_host } => {
                let endpoint = rebase_endpoint(
                    endpoint,
                    get_endpoint_base(&endpoint).wrapping_add(address.wrapping_sub(local.start)),
                );
                let is_well_formed = (endpoint.x + extent[0]..=i32::MAX as usize).contains(&endpoint.pitch)
                    && (MEMORY_TYPE_HOST..=MEMORY_TYPE_UNIFIED).contains(&endpoint.kind)
                    && (endpoint.kind != MEMORY_TYPE_HOST || is_host);
                return Ok(Self { endpoint, is_valid: is_valid && is_well_formed, is_host, ..unchanged });
            }
            MemoryKind::CopyOnly(start) => (RowLayout { start, ..local }, None),
            MemoryKind::Pageable => {
                // In a graph, the driver reads unpinned memory without waiting for the host node that fills it.
                let (start, buffer): (_, Box<dyn Send + Sync>) = match local.packed_len() {
                    len if is_capturing || len <= STAGING_CHUNK_BYTES => buffers::acquire_staging_buffer(cx, len)
                        .map(|buffer| (buffer.address(), Box::new(buffer) as _))?,
                    len => cx.allocate_arena(len).map(|allocation| (allocation.address, Box::new(allocation) as _))?,
                };
                (RowLayout::new_packed(start, extent), Some(buffer))
            }
        };
        let height = if buffer.is_some() { extent[1] } else { endpoint.height };
        let endpoint = CopyEndpoint3D {
            kind: MEMORY_TYPE_HOST,
            host: remote.start,
            pitch: remote.pitch,
            height,
            ..CopyEndpoint3D::default()
        };
        let staged_rows = Some(StagedRows { worker: cx.worker, local, remote });
        Ok(Self { endpoint, staged_rows, buffer, is_host: true, is_valid: false })
    }

    /// Whether the end is pinned memory that the client must transfer itself.
    pub fn is_copy_only(&self) -> bool {
        self.staged_rows.is_some() && self.buffer.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_endpoint(host: usize, pitch: usize, height: usize) -> CopyEndpoint3D {
        CopyEndpoint3D { kind: MEMORY_TYPE_HOST, host, pitch, height, ..CopyEndpoint3D::default() }
    }

    #[test]
    fn rows_follow_offsets_and_pitches() {
        let endpoint = CopyEndpoint3D { x: 1, y: 1, z: 1, ..create_endpoint(1000, 10, 4) };
        let layout = RowLayout::new(&endpoint, [3, 2, 2]).unwrap();
        assert_eq!(layout.row_addresses().collect::<Vec<_>>(), [1051, 1061, 1091, 1101]);
        assert_eq!((layout.span_len(), layout.packed_len()), (53, 12));
    }

    #[test]
    fn overlapping_rows_are_rejected() {
        assert!(RowLayout::new(&create_endpoint(1000, 2, 4), [3, 2, 1]).is_err());
        assert!(RowLayout::new(&create_endpoint(1000, 3, 1), [3, 2, 2]).is_err());
    }

    #[test]
    fn copy_skips_the_bytes_between_rows() {
        let (source, mut destination) = ([1u8, 2, 3, 4], [9u8; 6]);
        let create_layout = |host, pitch| RowLayout::new(&create_endpoint(host, pitch, 2), [2, 2, 1]).unwrap();
        // SAFETY: both layouts lie within their arrays.
        unsafe {
            create_layout(source.as_ptr() as usize, 2).copy_to(create_layout(destination.as_mut_ptr() as usize, 3))
        };
        assert_eq!(destination, [1, 2, 9, 3, 4, 9]);
    }
}
