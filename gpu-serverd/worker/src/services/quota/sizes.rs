//! Lower bounds for the GPU memory that an allocation takes.

use outboard_calls::{sys, types::Enum};

/// The driver serves small allocations from blocks of this size.
pub const BLOCK_BYTES: u64 = 2 << 20;

/// Rounds a linear allocation up to whole blocks, unless it can share a block with others.
pub fn round_allocation_size(size: usize) -> u64 {
    let bytes = size as u64;
    if bytes > BLOCK_BYTES / 2 { bytes.checked_next_multiple_of(BLOCK_BYTES).unwrap_or(bytes) } else { bytes }
}

/// `CUDA_ARRAY3D_DESCRIPTOR`, with an integer in place of cudarc's enum.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ArrayDescriptor {
    pub extent: [usize; 3],
    pub format: Enum,
    pub channel_count: u32,
    pub flags: u32,
}

impl ArrayDescriptor {
    /// Returns the array's size without padding and without further mipmap levels.
    pub fn compute_min_bytes(self) -> u64 {
        use sys::CUarray_format::*;
        let is_one_of = |formats: &[sys::CUarray_format]| formats.iter().any(|&format| format as Enum == self.format);
        let channel_bits = match () {
            () if self.flags & (sys::CUDA_ARRAY3D_SPARSE | sys::CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 => 0,
            () if is_one_of(&[CU_AD_FORMAT_UNSIGNED_INT32, CU_AD_FORMAT_SIGNED_INT32, CU_AD_FORMAT_FLOAT]) => 32,
            () if is_one_of(&[CU_AD_FORMAT_UNSIGNED_INT16, CU_AD_FORMAT_SIGNED_INT16, CU_AD_FORMAT_HALF]) => 16,
            () if is_one_of(&[CU_AD_FORMAT_UNSIGNED_INT8, CU_AD_FORMAT_SIGNED_INT8]) => 8,
            () => 1,
        };
        let dimensions = self.extent.iter().map(|&length| length.max(1) as u64);
        dimensions.fold(channel_bits * u64::from(self.channel_count), u64::saturating_mul) / 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_allocations_round_up_to_blocks() {
        let sizes = [1, 1 << 20, (1 << 20) + 1, (2 << 20) + 1, usize::MAX];
        assert_eq!(sizes.map(round_allocation_size), [1, 1 << 20, 2 << 20, 4 << 20, u64::MAX]);
    }

    #[test]
    fn only_backed_arrays_have_a_size() {
        let format = sys::CUarray_format::CU_AD_FORMAT_HALF as Enum;
        let array = ArrayDescriptor { extent: [10, 3, 0], format, channel_count: 4, flags: 0 };
        assert_eq!(array.compute_min_bytes(), 240);
        assert_eq!(ArrayDescriptor { flags: sys::CUDA_ARRAY3D_SPARSE, ..array }.compute_min_bytes(), 0);
    }
}
