//! The reference with which a spare worker keeps the first GPU's primary context initialized for its future client.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use outboard_calls::{sys, table::*};

use crate::{driver, error::CudaResult};

#[derive(Default)]
pub struct SpareContext {
    is_retained: AtomicBool,
}

impl SpareContext {
    /// Retains the context, unless the GPU's compute mode would then exclude other processes.
    pub fn retain() -> Self {
        let compute_mode = driver::get_device_attribute(0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
        let is_retained = compute_mode == Ok(sys::CUcomputemode::CU_COMPUTEMODE_DEFAULT as i32)
            // SAFETY: `context` is the only pointer.
            && unsafe { driver::query(|context| cuDevicePrimaryCtxRetain { context, device: 0 }) }.is_ok();
        Self { is_retained: is_retained.into() }
    }

    /// Releases the reference. Does nothing if there is none.
    pub fn release(&self) -> CudaResult {
        if !self.is_retained.swap(false, SeqCst) {
            return Ok(());
        }
        // SAFETY: the call takes no pointers.
        unsafe { driver::call(cuDevicePrimaryCtxRelease_v2 { device: 0 }) }
    }
}
