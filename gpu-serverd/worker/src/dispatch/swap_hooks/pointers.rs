//! Hooks that describe movable allocations as the program requested them, and not as the mappings behind them.

use outboard_calls::table::{prelude::*, *};
use sys::CUpointer_attribute::*;

use super::get_swap;
use crate::{dispatch::hook_table::HookTable, error::CudaResult, services::Services};

#[derive(Clone, Copy)]
struct Allocation {
    start: Address,
    size: usize,
    /// 0 for an allocation from a pool.
    context: Context,
    /// 0 for a linear allocation.
    pool: Handle,
}

fn find_allocation(services: &Services, address: Address) -> Option<Allocation> {
    let swap = get_swap(services);
    let linear = swap.allocator.inventory.lock().find_linear(address);
    let linear =
        linear.map(|(start, linear)| Allocation { start, size: linear.size, context: linear.context, pool: 0 });
    linear.or_else(|| {
        let (start, allocation) = swap.pools.find_allocation(address)?;
        Some(Allocation { start, size: allocation.size, context: 0, pool: allocation.pool })
    })
}

impl Allocation {
    fn get_word_attribute(self, attribute: Enum) -> Option<usize> {
        let values = [
            (CU_POINTER_ATTRIBUTE_CONTEXT, self.context),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, self.start),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, self.size),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, self.pool),
        ];
        values.into_iter().find(|&(known, _)| known as Enum == attribute).map(|(_, value)| value)
    }

    /// Corrects the value of `attribute` that the driver has written to `output`.
    ///
    /// # Safety
    /// `output` is null or valid for the attribute.
    unsafe fn correct_attribute(self, attribute: Enum, output: *mut u8) -> CudaResult {
        // SAFETY: guaranteed by the caller. The last two values differ only in their first byte, whatever their width.
        unsafe {
            match self.get_word_attribute(attribute) {
                Some(value) => Out(output.cast()).write(value),
                None if attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE as Enum => {
                    Out(output).write((self.pool == 0).into())
                }
                None if attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES as Enum => Out(output).write(0),
                None => Ok(()),
            }
        }
    }
}

pub fn register_hooks(hooks: &mut HookTable) {
    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.wrap(|services, call: cuPointerGetAttribute, inner| {
            let Some(allocation) = find_allocation(services, call.address) else { return inner(call) };
            if allocation.get_word_attribute(call.attribute).is_none() {
                inner(call)?;
            }
            allocation.correct_attribute(call.attribute, call.value.0)
        });
        hooks.wrap(|services, call: cuPointerGetAttributes, inner| {
            inner(call)?;
            let (Some(allocation), count) = (find_allocation(services, call.address), call.count as usize) else {
                return Ok(());
            };
            let mut outputs = call.attributes.slice(count)?.iter().zip(call.values.slice(count)?);
            outputs.try_for_each(|(&attribute, &output)| allocation.correct_attribute(attribute, output))
        });
        hooks.wrap(|services, call: cuMemGetAddressRange_v2, inner| {
            inner(call)?;
            if let Some(Allocation { start, size, .. }) = find_allocation(services, call.address) {
                call.base.write_if_non_null(start);
                call.size.write_if_non_null(size);
            }
            Ok(())
        });
    }
}
