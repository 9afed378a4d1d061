//! The hooks of a swappable worker. They run in front of the others, and no other worker has them.

mod memory;
mod pointers;
mod pools;

use std::sync::Arc;

use outboard_calls::{
    Call, CallInfo,
    table::{prelude::*, *},
};

use super::hook_table::HookTable;
use crate::{
    error::CudaResult,
    services::{Services, swap::Swap},
};

/// The driver calls that neither wake a lease nor count as its activity. Watchdog threads poll them.
const UNGATED_CALLS: [&CallInfo; 8] = [
    cuCtxSynchronize::INFO,
    cuCtxSynchronize_v2::INFO,
    cuDeviceGetAttribute::INFO,
    cuEventElapsedTime::INFO,
    cuEventQuery::INFO,
    cuEventSynchronize::INFO,
    cuStreamQuery::INFO,
    cuStreamSynchronize::INFO,
];
/// The internal calls that can use the GPU or its memory. The others must run even while the lease is paused, since its
/// pending work may depend on them.
const GATED_INTERNAL_CALLS: [&CallInfo; 4] =
    [outboardExportCall::INFO, outboardGetKernelInfo::INFO, outboardPin::INFO, outboardReleaseSpare::INFO];

fn get_swap(services: &Services) -> &Swap {
    services.swap.as_ref().expect("only a swappable worker has these hooks")
}

pub fn register_hooks(hooks: &mut HookTable, swap: &Arc<Swap>) {
    register_context_hooks(hooks);
    memory::register_hooks(hooks);
    pointers::register_hooks(hooks);
    pools::register_hooks(hooks);
    let driver_calls = DRIVER.iter().flat_map(|(_, calls)| *calls).copied();
    let gated_calls = driver_calls.filter(|info| UNGATED_CALLS.iter().all(|ungated| ungated.id != info.id));
    for info in gated_calls.chain(GATED_INTERNAL_CALLS) {
        let swap = swap.clone();
        hooks.wrap_hook(info, |inner| {
            Box::new(move |services, header, arguments| swap.run_call(|| inner(services, header, arguments)))
        });
    }
}

/// Wraps the call `C`, which creates a context and writes it to the output that `get_output` returns.
fn wrap_context_creation<C: Call + 'static>(hooks: &mut HookTable, get_output: fn(C) -> Out<Context>) {
    hooks.wrap(move |services, call: C, inner| {
        inner(call)?;
        // SAFETY: see `HookTable` for the pointers that a hook receives.
        let context = unsafe { get_output(call).read() }?;
        get_swap(services).allocator.inventory.lock().created_contexts.insert(context, 0);
        Ok(())
    });
}

/// Wraps the call `C`, which may destroy the primary context or a green one.
fn wrap_primary_release<C: Call>(hooks: &mut HookTable) {
    hooks.wrap(|services, call: C, inner| destroy_context(services, None, || inner(call)));
}

fn destroy_context(services: &Services, context: Option<Context>, destroy: impl FnOnce() -> CudaResult) -> CudaResult {
    get_swap(services).run_context_destruction(context, &services.broker, destroy)
}

fn register_context_hooks(hooks: &mut HookTable) {
    wrap_context_creation(hooks, |call: cuCtxCreate_v2| call.context);
    wrap_context_creation(hooks, |call: cuCtxCreate_v3| call.context);
    wrap_context_creation(hooks, |call: cuCtxCreate_v4| call.context);
    wrap_primary_release::<cuDevicePrimaryCtxRelease_v2>(hooks);
    wrap_primary_release::<cuDevicePrimaryCtxReset>(hooks);
    wrap_primary_release::<cuDevicePrimaryCtxReset_v2>(hooks);
    wrap_primary_release::<cuGreenCtxDestroy>(hooks);
    wrap_primary_release::<outboardReleaseSpare>(hooks);
    hooks.wrap(|services, call: cuCtxDestroy_v2, inner| destroy_context(services, Some(call.context), || inner(call)));
    hooks.wrap(|services, call: cuCtxAttach, inner| {
        inner(call)?;
        // SAFETY: see `HookTable` for the pointers that a hook receives.
        let context = unsafe { call.context.read() }?;
        get_swap(services).allocator.inventory.lock().created_contexts.entry(context).and_modify(|count| *count += 1);
        Ok(())
    });
    hooks.wrap(|services, call: cuCtxDetach, inner| {
        let inventory = &get_swap(services).allocator.inventory;
        if inventory.lock().created_contexts.get(&call.context).is_none_or(|&count| count == 0) {
            return destroy_context(services, Some(call.context), || inner(call));
        }
        inner(call)?;
        inventory.lock().created_contexts.entry(call.context).and_modify(|count| *count -= 1);
        Ok(())
    });
}
