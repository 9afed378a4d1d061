//! Fetches a kernel's parameter layout from the worker on first use.

use outboard_calls::{Function, Out, table::outboardGetKernelInfo, types::Parameter};
use parking_lot::MappedRwLockReadGuard;

use crate::{call::call_context::CallContext, error::CudaResult, state::kernels::Kernel};

/// Most kernels have at most this many parameters. The others take a second request.
const INITIAL_PARAMETER_CAPACITY: usize = 32;

/// Returns the kernel `function` under the registry's read lock. The caller must drop it before it sends a request.
#[inline]
pub fn get_kernel(cx: &CallContext, function: Function) -> CudaResult<MappedRwLockReadGuard<'static, Kernel>> {
    // The loop repeats if another thread changes the kernel's attributes during the fetch.
    loop {
        if let Some(kernel) = cx.worker.kernels.get(function) {
            return Ok(kernel);
        }
        fetch_kernel(cx, function)?;
    }
}

#[cold]
fn fetch_kernel(cx: &CallContext, function: Function) -> CudaResult {
    let (epoch, mut parameters) = (cx.worker.kernels.epoch(), vec![Parameter::default(); INITIAL_PARAMETER_CAPACITY]);
    loop {
        let (capacity, buffer) = (parameters.len(), Out(parameters.as_mut_ptr()));
        // SAFETY: `buffer` points to `capacity` elements.
        let info = unsafe {
            cx.query(|description| outboardGetKernelInfo { function, description, capacity, parameters: buffer })
        }?;
        parameters.resize(info.parameters, Parameter::default());
        if info.parameters <= capacity {
            cx.worker.kernels.insert(function, Kernel::new(info, parameters, epoch));
            return Ok(());
        }
    }
}
