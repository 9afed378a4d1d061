//! Copies large ranges of managed memory by DMA, for the coherence protocol. The CPU's loads and stores would migrate
//! each page, and the next kernel would migrate it back.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use outboard_calls::table::{prelude::*, *};
use outboard_coherence::{
    MAX_TRANSFER_BYTES,
    wire::{Command, Operation, WatchMode},
};

use crate::{driver, error::CudaResult};

#[derive(Default)]
pub struct ManagedCopier {
    /// The context in which each half of the client's staging buffer was last pinned: for reads, and for writes.
    pinning_contexts: [AtomicUsize; 2],
}

/// Returns the context of the managed memory at `address`. For other memory, the driver gives defaults and no error.
fn find_managed_context(address: Address) -> Option<Context> {
    use sys::CUpointer_attribute::*;
    let (mut is_managed, mut context) = (0u32, 0);
    let attributes = [CU_POINTER_ATTRIBUTE_IS_MANAGED as Enum, CU_POINTER_ATTRIBUTE_CONTEXT as Enum];
    let mut values = [(&raw mut is_managed).cast(), (&raw mut context).cast()];
    let call = cuPointerGetAttributes {
        count: 2,
        attributes: attributes[..].into(),
        values: Raw(values.as_mut_ptr()),
        address,
    };
    // SAFETY: each value refers to a local of its attribute's type.
    unsafe { driver::call(call) }.ok()?;
    (is_managed != 0 && context != 0).then_some(context)
}

impl ManagedCopier {
    /// Returns the context for [`Self::copy`], if `command` is a large read or write of managed memory. The client sends
    /// those unwatched only while the GPU is idle, so the driver does not block.
    pub fn find_context(command: &Command) -> Option<Context> {
        let is_copy = matches!(command.operation, Operation::Read | Operation::Write);
        (is_copy && command.mode == WatchMode::Unwatched && command.staging != 0)
            .then(|| find_managed_context(command.address))?
    }

    /// Copies the data of `command`, and leaves `context` current.
    ///
    /// # Safety
    /// The command's range and its staging buffer are mapped.
    pub unsafe fn copy(&self, context: Context, command: &Command) -> CudaResult {
        let (Command { address, len, staging, .. }, is_write) = (*command, command.operation == Operation::Write);
        let (to, from) = if is_write { (address, staging) } else { (staging, address) };
        driver::set_current_context(context)?;
        // SAFETY: guaranteed by the caller.
        unsafe {
            if self.pinning_contexts[usize::from(is_write)].swap(context, Relaxed) != context {
                // If another context has pinned it, or this fails, the copy is still correct.
                let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
                let _ = driver::call(cuMemHostRegister_v2 { address: staging, size: MAX_TRANSFER_BYTES, flags });
            }
            driver::call(cuMemcpyAsync { to, from, len, stream: Stream::LEGACY })?;
            driver::call(cuStreamSynchronize { stream: Stream::LEGACY })
        }
    }
}
