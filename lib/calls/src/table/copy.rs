//! Copies and memsets. Host addresses are plain integers here, and the client's handlers transfer the data.

use super::prelude::*;

crate::call::calls! { copy_calls:
    600 blocking cuMemcpy @4000 | cuMemcpy_ptds @7000 (to: usize, from: usize, len: usize) => copy::copy_unified;
    601 posted cuMemcpyAsync @4000 | cuMemcpyAsync_ptsz @7000 (to: usize, from: usize, len: usize, stream: Stream) => copy::copy_unified_async;
    602 blocking cuMemcpyHtoD_v2 @3020 | cuMemcpyHtoD_v2_ptds @7000 (to: Address, from: usize, len: usize) => copy::upload;
    603 posted cuMemcpyHtoDAsync_v2 @3020 | cuMemcpyHtoDAsync_v2_ptsz @7000 (to: Address, from: usize, len: usize, stream: Stream) => copy::upload_async;
    604 blocking cuMemcpyDtoH_v2 @3020 | cuMemcpyDtoH_v2_ptds @7000 (to: usize, from: Address, len: usize) => copy::download;
    605 posted cuMemcpyDtoHAsync_v2 @3020 | cuMemcpyDtoHAsync_v2_ptsz @7000 (to: usize, from: Address, len: usize, stream: Stream) => copy::download_async;
    606 posted cuMemcpyDtoD_v2 @3020 | cuMemcpyDtoD_v2_ptds @7000 (to: Address, from: Address, len: usize) => copy::copy_on_device;
    607 posted cuMemcpyDtoDAsync_v2 @3020 | cuMemcpyDtoDAsync_v2_ptsz @7000 (to: Address, from: Address, len: usize, stream: Stream) [CAPTURABLE] => copy::copy_on_device_async;
    608 blocking cuMemcpyPeer @4000 | cuMemcpyPeer_ptds @7000 (to: Address, to_context: Context, from: Address, from_context: Context, len: usize) => copy::copy_peer;
    609 blocking cuMemcpyPeerAsync @4000 | cuMemcpyPeerAsync_ptsz @7000 (to: Address, to_context: Context, from: Address, from_context: Context, len: usize, stream: Stream) => copy::copy_peer_async;
    610 posted cuMemcpyBatchAsync @12080 | cuMemcpyBatchAsync_ptsz @12080 (to: In<usize> = count, from: In<usize> = count, lens: In<usize> = count, count: usize, attributes: In<[u32; 6]> = attribute_count, starts: In<usize> = attribute_count, attribute_count: usize, failed: Out<usize>, stream: Stream) => batch::copy_1d_v1;
    611 posted cuMemcpyBatchAsync_v2 @13000 | cuMemcpyBatchAsync_v2_ptsz @13000 (to: In<usize> = count, from: In<usize> = count, lens: In<usize> = count, count: usize, attributes: In<[u32; 6]> = attribute_count, starts: In<usize> = attribute_count, attribute_count: usize, stream: Stream) => batch::copy_1d;
    612 blocking cuMemcpy2D_v2 @3020 | cuMemcpy2D_v2_ptds @7000 (copy: In<Copy2D>) => pitched::copy_2d;
    613 blocking cuMemcpy2DUnaligned_v2 @3020 | cuMemcpy2DUnaligned_v2_ptds @7000 (copy: In<Copy2D>) => pitched::copy_2d_unaligned;
    614 posted cuMemcpy2DAsync_v2 @3020 | cuMemcpy2DAsync_v2_ptsz @7000 (copy: In<Copy2D>, stream: Stream) => pitched::copy_2d_async;
    615 blocking cuMemcpy3D_v2 @3020 | cuMemcpy3D_v2_ptds @7000 (copy: In<Copy3D>) => pitched::copy_3d;
    616 blocking cuMemcpy3DAsync_v2 @3020 | cuMemcpy3DAsync_v2_ptsz @7000 (copy: In<Copy3D>, stream: Stream) => pitched::copy_3d_async;
    617 blocking cuMemcpy3DPeer @4000 | cuMemcpy3DPeer_ptds @7000 (copy: In<Copy3D>) => pitched::copy_3d_peer;
    618 blocking cuMemcpy3DPeerAsync @4000 | cuMemcpy3DPeerAsync_ptsz @7000 (copy: In<Copy3D>, stream: Stream) => pitched::copy_3d_peer_async;
    619 blocking cuMemcpyHtoA_v2 @3020 | cuMemcpyHtoA_v2_ptds @7000 (to: Handle, offset: usize, from: usize, len: usize) => pitched::upload_array;
    620 blocking cuMemcpyHtoAAsync_v2 @3020 | cuMemcpyHtoAAsync_v2_ptsz @7000 (to: Handle, offset: usize, from: usize, len: usize, stream: Stream) => pitched::upload_array_async;
    621 blocking cuMemcpyAtoH_v2 @3020 | cuMemcpyAtoH_v2_ptds @7000 (to: usize, from: Handle, offset: usize, len: usize) => pitched::download_array;
    622 blocking cuMemcpyAtoHAsync_v2 @3020 | cuMemcpyAtoHAsync_v2_ptsz @7000 (to: usize, from: Handle, offset: usize, len: usize, stream: Stream) => pitched::download_array_async;
    // These three have no variant with a stream. They run on the legacy stream, which synchronizes with per-thread streams.
    623 blocking cuMemcpyDtoA_v2 @3020 | cuMemcpyDtoA_v2_ptds @7000 (to: Handle, offset: usize, from: Address, len: usize) [IMPLICIT_STREAM];
    624 blocking cuMemcpyAtoD_v2 @3020 | cuMemcpyAtoD_v2_ptds @7000 (to: Address, from: Handle, offset: usize, len: usize) [IMPLICIT_STREAM];
    625 blocking cuMemcpyAtoA_v2 @3020 | cuMemcpyAtoA_v2_ptds @7000 (to: Handle, to_offset: usize, from: Handle, from_offset: usize, len: usize) [IMPLICIT_STREAM];
    626 blocking cuMemcpy3DBatchAsync @12080 | cuMemcpy3DBatchAsync_ptsz @12080 (count: usize, operations: In<BatchCopy3D> = count, failed: Out<usize>, flags: u64, stream: Stream) => batch::copy_3d_v1;
    627 blocking cuMemcpy3DBatchAsync_v2 @13000 | cuMemcpy3DBatchAsync_v2_ptsz @13000 (count: usize, operations: In<BatchCopy3D> = count, flags: u64, stream: Stream) => batch::copy_3d;
    630 posted cuMemsetD8_v2 @3020 | cuMemsetD8_v2_ptds @7000 (to: Address, value: u8, count: usize) => memset::set_u8;
    631 posted cuMemsetD16_v2 @3020 | cuMemsetD16_v2_ptds @7000 (to: Address, value: u16, count: usize) => memset::set_u16;
    632 posted cuMemsetD32_v2 @3020 | cuMemsetD32_v2_ptds @7000 (to: Address, value: u32, count: usize) => memset::set_u32;
    633 posted cuMemsetD8Async @3020 | cuMemsetD8Async_ptsz @7000 (to: Address, value: u8, count: usize, stream: Stream) [CAPTURABLE] => memset::set_u8_async;
    634 posted cuMemsetD16Async @3020 | cuMemsetD16Async_ptsz @7000 (to: Address, value: u16, count: usize, stream: Stream) => memset::set_u16_async;
    635 posted cuMemsetD32Async @3020 | cuMemsetD32Async_ptsz @7000 (to: Address, value: u32, count: usize, stream: Stream) => memset::set_u32_async;
    636 posted cuMemsetD2D8_v2 @3020 | cuMemsetD2D8_v2_ptds @7000 (to: Address, pitch: usize, value: u8, count: usize, rows: usize) => memset::set_2d_u8;
    637 posted cuMemsetD2D16_v2 @3020 | cuMemsetD2D16_v2_ptds @7000 (to: Address, pitch: usize, value: u16, count: usize, rows: usize) => memset::set_2d_u16;
    638 posted cuMemsetD2D32_v2 @3020 | cuMemsetD2D32_v2_ptds @7000 (to: Address, pitch: usize, value: u32, count: usize, rows: usize) => memset::set_2d_u32;
    639 posted cuMemsetD2D8Async @3020 | cuMemsetD2D8Async_ptsz @7000 (to: Address, pitch: usize, value: u8, count: usize, rows: usize, stream: Stream) => memset::set_2d_u8_async;
    640 posted cuMemsetD2D16Async @3020 | cuMemsetD2D16Async_ptsz @7000 (to: Address, pitch: usize, value: u16, count: usize, rows: usize, stream: Stream) => memset::set_2d_u16_async;
    641 posted cuMemsetD2D32Async @3020 | cuMemsetD2D32Async_ptsz @7000 (to: Address, pitch: usize, value: u32, count: usize, rows: usize, stream: Stream) => memset::set_2d_u32_async;
    642 posted cuMemcpyWithAttributesAsync @13020 | cuMemcpyWithAttributesAsync_ptsz @13020 (to: Address, from: Address, len: usize, attributes: In<[u32; 6]>, stream: Stream) => batch::copy_single_1d;
    643 blocking cuMemcpy3DWithAttributesAsync @13020 | cuMemcpy3DWithAttributesAsync_ptsz @13020 (operation: In<BatchCopy3D>, flags: u64, stream: Stream) => batch::copy_single_3d;
}
