//! Encodes a launch's kernel parameters and attributes, and derives what determines whether the launch is valid.

use std::{
    hash::{BuildHasher, Hash},
    mem::offset_of,
};

use outboard_calls::{
    Frame, In, Status, Stream, sys,
    types::{Enum, LaunchAttribute, LaunchConfig},
};
use rustc_hash::FxBuildHasher;
use zerocopy::IntoBytes;

use crate::{
    error::CudaResult,
    state::kernels::{Kernel, LaunchKey},
};

/// The same on every GPU since compute capability 3.0.
const MAX_GRID_SIZE: [u32; 3] = [i32::MAX as u32, 65535, 65535];

#[derive(Default)]
pub struct LaunchProperties {
    grid: [u32; 3],
    /// The cluster size from a launch attribute, which overrides the kernel's own.
    cluster: Option<[u32; 3]>,
    pub key: LaunchKey,
    /// The launch records an event or has an output, so it is never posted.
    pub must_wait: bool,
}

impl LaunchProperties {
    #[inline]
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: u32) -> Self {
        Self { grid, key: LaunchKey { block, shared_bytes, ..LaunchKey::default() }, ..Self::default() }
    }

    /// Makes `key` depend on `value`.
    pub fn add_to_key(&mut self, value: impl Hash) {
        self.key.options_digest = FxBuildHasher.hash_one((self.key.options_digest + 1, value)) >> 1;
    }

    /// Whether the grid is within the limits and is a whole number of clusters.
    #[inline]
    pub fn is_grid_valid(&self, kernel: &Kernel) -> bool {
        let cluster = self.cluster.unwrap_or(kernel.cluster);
        (0..3).all(|axis| {
            (1..=MAX_GRID_SIZE[axis]).contains(&self.grid[axis])
                && (cluster[axis] <= 1 || self.grid[axis].is_multiple_of(cluster[axis]))
        })
    }
}

/// The two ways to pass kernel parameters, each with the frame offset of its pointer.
#[derive(Clone, Copy)]
pub struct ParameterSource {
    /// An array with a pointer to each parameter, or null.
    pub pointers: *mut *mut u8,
    pub pointers_slot: usize,
    /// A list of keys and values that describes one buffer with all parameters, or null.
    pub extra: *mut *mut u8,
    pub extra_slot: usize,
}

impl ParameterSource {
    /// For a call that has no `extra` argument.
    pub fn from_pointers(pointers: *mut *mut u8, pointers_slot: usize) -> Self {
        Self { pointers, pointers_slot, extra: std::ptr::null_mut(), extra_slot: 0 }
    }
}

/// Copies the parameters of `kernel` into `frame`. Returns 0 if they came as a pointer array alone, and otherwise a
/// number that differs whenever the driver's status might.
#[inline]
pub unsafe fn pack_parameters(frame: &mut Frame, kernel: &Kernel, source: ParameterSource) -> CudaResult<usize> {
    if !source.pointers.is_null() {
        let array_size = 8 * kernel.parameters.len();
        let array = frame.append_zeroed(array_size + kernel.parameter_bytes, 8)?;
        frame.set_pointer(source.pointers_slot, array);
        for (index, parameter) in kernel.parameters.iter().enumerate() {
            let (value, offset) = (source.pointers.add(index).read(), array + array_size + parameter.offset);
            if value.is_null() {
                return Err(Status::INVALID_VALUE);
            }
            frame.slice_mut(offset, parameter.size).as_mut_ptr().copy_from_nonoverlapping(value, parameter.size);
            frame.set_pointer(array + 8 * index, offset);
        }
    }
    match (source.pointers.is_null(), source.extra.is_null()) {
        (false, true) => Ok(0),
        (true, true) => Ok(1),
        (_, false) => Ok(2
            + 2 * pack_extra(frame, source.extra_slot, source.extra.cast())?
            + usize::from(source.pointers.is_null())),
    }
}

/// Copies the `extra` list and its parameter buffer into `frame`, and returns the buffer's size.
unsafe fn pack_extra(frame: &mut Frame, slot: usize, mut extra: *const usize) -> CudaResult<usize> {
    const END: usize = sys::CU_LAUNCH_PARAM_END_AS_INT as usize;
    const BUFFER: usize = sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize;
    const SIZE: usize = sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize;
    let (mut buffer, mut size) = (0, 0);
    loop {
        match extra.read() {
            END => break,
            BUFFER => buffer = extra.add(1).read(),
            SIZE => size = In(extra.add(1).read() as *mut usize).read()?,
            _ => return Err(Status::INVALID_VALUE),
        }
        extra = extra.add(2);
    }
    let list = frame.add_input(slot, [BUFFER, 0, SIZE, 0, END].as_ptr(), 5)?.ok_or(Status::UNKNOWN)?;
    frame.add_input(list + 8, buffer as *const u8, size)?;
    frame.add_input(list + 24, &size, 1)?;
    Ok(size)
}

/// The number of significant bytes in each launch attribute's value, by attribute id. `None` marks a value that holds a
/// handle or is not known.
#[rustfmt::skip]
const ATTRIBUTE_SIZES: [Option<usize>; 19] = [
    Some(0), Some(28), Some(4), Some(4), Some(12), Some(4), Some(4), None, Some(4),
    Some(2), Some(4), Some(12), None, None, Some(4), None, Some(4), Some(4), Some(4),
];

/// Copies `config` and its attributes into `frame`, with `stream` as its stream. Padding and unused bytes become zero.
pub unsafe fn pack_config(
    frame: &mut Frame,
    slot: usize,
    config: &LaunchConfig,
    stream: Stream,
) -> CudaResult<LaunchProperties> {
    use sys::CUlaunchAttributeID::*;
    const COOPERATIVE: Enum = CU_LAUNCH_ATTRIBUTE_COOPERATIVE as Enum;
    const CLUSTER: Enum = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION as Enum;
    const PREFERRED_CLUSTER: Enum = CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION as Enum;
    const UPDATABLE: Enum = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE as Enum;

    let attributes = In(config.attributes).slice(config.count as usize)?;
    let base = frame.append_zeroed(size_of::<LaunchConfig>() + size_of_val(attributes), 8)?;
    frame.set_pointer(slot, base);
    frame.set(base + offset_of!(LaunchConfig, grid), [config.grid, config.block]);
    frame.set(base + offset_of!(LaunchConfig, shared), config.shared);
    frame.set(base + offset_of!(LaunchConfig, stream), stream);
    frame.set(base + offset_of!(LaunchConfig, count), config.count);
    frame.set_pointer(base + offset_of!(LaunchConfig, attributes), base + size_of::<LaunchConfig>());

    let mut properties = LaunchProperties::new(config.grid, config.block, config.shared);
    for (index, attribute) in attributes.iter().enumerate() {
        let offset = base + size_of::<LaunchConfig>() + index * size_of::<LaunchAttribute>();
        let size = ATTRIBUTE_SIZES.get(attribute.id as usize).copied().flatten();
        let value = &attribute.value.as_bytes()[..size.unwrap_or(size_of_val(&attribute.value))];
        frame.set(offset, attribute.id);
        frame.slice_mut(offset + offset_of!(LaunchAttribute, value), value.len()).copy_from_slice(value);
        properties.add_to_key((attribute.id, value));
        properties.must_wait |= size.is_none();
        let [x, y, z, ..] = attribute.value;
        match attribute.id {
            CLUSTER if x != 0 => properties.cluster = Some([x, y, z]),
            COOPERATIVE | PREFERRED_CLUSTER if x != 0 => properties.add_to_key(config.grid),
            // The driver writes the node's handle after the flag.
            UPDATABLE => {
                frame.add_destination(config.attributes.add(index).cast::<u8>().add(16), offset + 16, 8, false)
            }
            _ => {}
        }
    }
    Ok(properties)
}

#[cfg(test)]
mod tests {
    use outboard_calls::{
        Function, Raw, slot,
        sys::CUlaunchAttributeID::*,
        table::cuLaunchKernelEx,
        types::{KernelInfo, Parameter},
    };

    use super::*;

    fn create_frame() -> Frame {
        let (mut frame, parameters, extra) = (Frame::default(), Raw::NULL, Raw::NULL);
        // SAFETY: the pointers are null.
        unsafe { frame.start(cuLaunchKernelEx { config: Raw::NULL, function: Function(1), parameters, extra }) }
            .unwrap();
        frame
    }

    fn create_kernel() -> Kernel {
        Kernel::new(KernelInfo::default(), vec![Parameter { offset: 0, size: 1 }, Parameter { offset: 4, size: 4 }], 0)
    }

    fn get_properties(grid: [u32; 3], id: sys::CUlaunchAttributeID, words: &[u32]) -> LaunchProperties {
        let mut attribute = LaunchAttribute { id: id as Enum, padding: 0, value: [0; 16] };
        attribute.value[..words.len()].copy_from_slice(words);
        let config = LaunchConfig {
            grid,
            block: [1; 3],
            shared: 0,
            stream: Stream::LEGACY,
            attributes: &mut attribute,
            count: 1,
        };
        // SAFETY: `config` points to one attribute.
        unsafe { pack_config(&mut create_frame(), slot!(cuLaunchKernelEx, config), &config, config.stream) }.unwrap()
    }

    fn pack_values(mut pointers: [*mut u8; 2]) -> CudaResult<Frame> {
        let (mut frame, source) = (
            create_frame(),
            ParameterSource::from_pointers(pointers.as_mut_ptr(), slot!(cuLaunchKernelEx, parameters)),
        );
        // SAFETY: each of the tests' pointers is null or to a value of the parameter's size.
        unsafe { pack_parameters(&mut frame, &create_kernel(), source) }.map(|_| frame)
    }

    #[test]
    fn parameters_keep_the_kernel_layout() {
        let frame = pack_values([&mut 7, [1, 2, 3, 4].as_mut_ptr()]).unwrap();
        assert!(frame.body().ends_with(&[7, 0, 0, 0, 1, 2, 3, 4]));
    }

    #[test]
    fn null_parameter_is_rejected() {
        assert_eq!(pack_values([&mut 7, std::ptr::null_mut()]).err(), Some(Status::INVALID_VALUE));
    }

    #[test]
    fn key_ignores_unused_attribute_bytes() {
        let get_key = |words: &[u32]| get_properties([1; 3], CU_LAUNCH_ATTRIBUTE_PRIORITY, words).key;
        assert_eq!(get_key(&[1, 0]), get_key(&[1, 99]));
        assert_ne!(get_key(&[1]), get_key(&[2]));
    }

    #[test]
    fn grid_must_be_a_multiple_of_the_cluster() {
        let is_valid = |grid| {
            get_properties(grid, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[2, 1, 1]).is_grid_valid(&create_kernel())
        };
        assert_eq!([[4, 1, 1], [3, 1, 1], [0, 1, 1], [2, 65536, 1]].map(is_valid), [true, false, false, false]);
    }

    #[test]
    fn launch_that_records_an_event_is_not_posted() {
        assert!(get_properties([1; 3], CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT, &[]).must_wait);
    }
}
