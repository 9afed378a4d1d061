//! Kernel launches, validated as NVIDIA's driver validates them.

use std::sync::Arc;

use super::function::MAX_DYNAMIC_SHARED_BYTES;
use super::stream::{Completion, submit_operation};
use crate::abi::{Address, Handle, In};
use crate::attributes::{MAX_BLOCK, MAX_GRID, MAX_THREADS_PER_BLOCK, MULTIPROCESSORS};
use crate::error::*;
use crate::kernels::KernelCode;
use crate::queue::Work;
use crate::state::*;

// Values of `CUlaunchAttributeID`.
const COOPERATIVE: u32 = 2;
const CLUSTER_DIMENSION: u32 = 4;

const MAX_CLUSTER_BLOCKS: u128 = 8;

/// `CUlaunchAttribute`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: In<LaunchAttribute>,
    attribute_count: u32,
}

fn compute_volume(dimensions: &[u32]) -> u128 {
    dimensions.iter().map(|&length| u128::from(length)).product()
}

fn is_within_limits(dimensions: [u32; 3], limits: [i32; 3]) -> bool {
    dimensions.into_iter().zip(limits).all(|(length, limit)| (1..=limit.cast_unsigned()).contains(&length))
}

fn validate_launch(driver: &Driver, launch: &KernelParametersV1, attributes: &[LaunchAttribute]) -> Status {
    let &KernelParametersV1 { function, grid, block, shared_bytes, .. } = launch;
    let thread_count = i32::try_from(compute_volume(&block)).unwrap_or(i32::MAX);
    require(is_within_limits(grid, MAX_GRID) && is_within_limits(block, MAX_BLOCK), INVALID_VALUE)?;
    require(thread_count <= MAX_THREADS_PER_BLOCK, INVALID_VALUE)?;
    let max_shared_bytes = driver.get_function_attribute(function, MAX_DYNAMIC_SHARED_BYTES)?.cast_unsigned();
    require(shared_bytes <= max_shared_bytes, INVALID_VALUE)?;
    for LaunchAttribute { value, .. } in attributes.iter().filter(|attribute| attribute.id == CLUSTER_DIMENSION) {
        let divides_grid = grid.into_iter().zip(value).all(|(length, &cluster)| length.is_multiple_of(cluster));
        require(divides_grid && compute_volume(&value[..3]) <= MAX_CLUSTER_BLOCKS, INVALID_CLUSTER_SIZE)?;
    }
    let is_cooperative = attributes.iter().any(|attribute| attribute.id == COOPERATIVE && attribute.value[0] != 0);
    let resident_blocks = driver.compute_occupancy(function, thread_count, shared_bytes as usize)? * MULTIPROCESSORS;
    let fits = compute_volume(&grid) <= resident_blocks.cast_unsigned().into();
    require(!is_cooperative || fits, COOPERATIVE_LAUNCH_TOO_LARGE)
}

/// Copies the arguments, which are given either as one pointer each or as a packed buffer in the `extra` list.
fn pack_arguments(code: &KernelCode, pointers: In<Address>, extra: In<Address>) -> Result<Vec<u8>> {
    if extra.is_null() {
        let mut packed = Vec::new();
        for (index, parameter) in code.parameters().iter().enumerate() {
            packed.resize(parameter.offset, 0);
            packed.extend(In::<u8>::from_address(pointers.get(index)?).to_vec(parameter.size)?);
        }
        return Ok(packed);
    }
    require(pointers.is_null(), INVALID_VALUE)?;
    let (mut buffer, mut buffer_bytes) = (0, 0);
    for index in (0..).step_by(2) {
        match extra.get(index)? {
            0 => break,
            1 => buffer = extra.get(index + 1)?,
            2 => buffer_bytes = In::<usize>::from_address(extra.get(index + 1)?).read()?,
            _ => return Err(INVALID_VALUE),
        }
    }
    require(buffer_bytes >= code.argument_bytes(), INVALID_VALUE)?;
    In::from_address(buffer).to_vec(code.argument_bytes())
}

/// Validates a launch in `context` and copies its arguments. `launch.function` is a `CUfunction` or a `CUkernel`.
pub fn build_kernel_operation(
    driver: &mut Driver,
    context: Handle,
    launch: KernelParametersV1,
    attributes: &[LaunchAttribute],
) -> Result<Operation> {
    let launch = KernelParametersV1 { function: driver.resolve_function(launch.function, context)?, ..launch };
    validate_launch(driver, &launch, attributes)?;
    let &Function { code, kernel, .. } = driver.get_function(launch.function)?;
    let arguments = pack_arguments(code, In::from_address(launch.argument_pointers), In::from_address(launch.extra))?;
    let pointers: Vec<_> =
        code.parameters().iter().map(|parameter| arguments.as_ptr() as Address + parameter.offset).collect();
    let v1 = KernelParametersV1 { argument_pointers: pointers.as_ptr() as Address, extra: 0, ..launch };
    let parameters = KernelParameters { v1, kernel: kernel.unwrap_or(0), context };
    super::observer::report_launch(code.name.get());
    let owned_launch = Arc::new(KernelLaunch { parameters, arguments, _argument_pointers: pointers });
    let (work_launch, globals) = (owned_launch.clone(), driver.get_context(context)?.globals.clone());
    Ok(Operation::Kernel(
        owned_launch,
        Work::new(move |_| code.run(v1.grid, v1.block, &work_launch.arguments, &globals)),
    ))
}

fn submit_launch(launch: KernelParametersV1, attributes: &[LaunchAttribute], stream: Handle) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_stream(stream)?.context;
    let operation = build_kernel_operation(&mut driver, context, launch, attributes)?;
    submit_operation(driver, stream, operation, Completion::Asynchronous)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    argument_pointers: Address,
    extra: Address,
) -> Status {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    submit_launch(KernelParametersV1 { function, grid, block, shared_bytes, argument_pointers, extra }, &[], stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchCooperativeKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    argument_pointers: Address,
) -> Status {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let launch = KernelParametersV1 { function, grid, block, shared_bytes, argument_pointers, extra: 0 };
    submit_launch(launch, &[LaunchAttribute { id: COOPERATIVE, padding: 0, value: [1; 16] }], stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchKernelEx(
    config: In<LaunchConfig>,
    function: Handle,
    argument_pointers: Address,
    extra: Address,
) -> Status {
    let LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count } = config.read()?;
    let launch = KernelParametersV1 { function, grid, block, shared_bytes, argument_pointers, extra };
    submit_launch(launch, &attributes.to_vec(attribute_count as usize)?, stream)
}
