//! Hooks for launches, which are both throttled and subject to the memory limit, and for the lifetime of their streams
//! and contexts.

use outboard_calls::{Call, Function, table::*, types::Context, wire::RequestHeader};

use super::hook_table::HookTable;
use crate::{driver, error::CudaResult, services::Services};

/// Intercepts the kernel launch `C`, whose kernel `get_function` returns.
fn intercept_launch<C: Call>(hooks: &mut HookTable, get_function: impl Fn(C) -> Function + Send + Sync + 'static) {
    hooks.intercept_with_header(move |services: &Services, header: &RequestHeader, call: C| {
        // SAFETY: see `HookTable` for the pointers that a hook receives.
        let launch = || unsafe { driver::call(call) };
        services.throttle.run_launch(header, || services.quota.kernels.run_launch(header, get_function(call), launch))
    });
}

/// Intercepts the call `C`, which may destroy or reset the context that `get_context` returns, or else the primary one.
fn intercept_context_destruction<C: Call + 'static>(hooks: &mut HookTable, get_context: fn(C) -> Option<Context>) {
    hooks.intercept(move |services, call: C| -> CudaResult {
        let context = get_context(call);
        services.throttle.remove_all_streams();
        services.quota.small_allocations.clear();
        // SAFETY: see `HookTable` for the pointers that a hook receives.
        unsafe { driver::call(call) }?;
        services.quota.kernels.remove_stale_reservations(context);
        Ok(())
    });
}

pub fn register_hooks(hooks: &mut HookTable) {
    intercept_launch(hooks, |call: cuLaunchKernel| call.function);
    intercept_launch(hooks, |call: cuLaunchKernelEx| call.function);
    intercept_launch(hooks, |call: cuLaunchCooperativeKernel| call.function);
    intercept_launch(hooks, |call: cuLaunch| call.function);
    intercept_launch(hooks, |call: cuLaunchGrid| call.function);
    intercept_launch(hooks, |call: cuLaunchGridAsync| call.function);

    intercept_context_destruction(hooks, |call: cuCtxDestroy_v2| Some(call.context));
    intercept_context_destruction(hooks, |call: cuCtxDetach| Some(call.context));
    intercept_context_destruction(hooks, |cuGreenCtxDestroy { green }| {
        // SAFETY: `context` is the only pointer.
        unsafe { driver::query(|context| cuCtxFromGreenCtx { context, green }) }.ok()
    });
    intercept_context_destruction::<cuDevicePrimaryCtxRelease_v2>(hooks, |_| None);
    intercept_context_destruction::<cuDevicePrimaryCtxReset>(hooks, |_| None);
    intercept_context_destruction::<cuDevicePrimaryCtxReset_v2>(hooks, |_| None);

    // SAFETY: see `HookTable` for the pointers that a hook receives.
    unsafe {
        hooks.intercept_with_header(|services, header, call: cuGraphLaunch| {
            services.quota.graphs.prepare_launch(header, call.exec, call.stream)?;
            services.throttle.run_launch(header, || driver::call(call))
        });
        hooks.intercept(|services, call: cuStreamBeginCapture_v2| {
            services.throttle.begin_capture(call.stream, || driver::call(call))
        });
        hooks.intercept(|services, call: cuStreamBeginCaptureToGraph| {
            services.throttle.begin_capture(call.stream, || driver::call(call))
        });
        hooks.intercept(|services, call: cuStreamEndCapture| {
            services.throttle.end_capture(call.stream, || driver::call(call))
        });
        hooks.intercept(|services, call: cuStreamDestroy_v2| {
            services.throttle.destroy_stream(call.stream, || driver::call(call))
        });
    }
}
