//! Kernel launches. The first launch with each `LaunchKey` waits for the driver's status, and later ones are posted.

use std::mem::offset_of;

use outboard_calls::{
    Function, slot,
    table::{cuLaunchCooperativeKernel, cuLaunchCooperativeKernelMultiDevice, cuLaunchKernel, cuLaunchKernelEx},
    types::DeviceLaunch,
};

use crate::{
    api::launch_arguments::{self, LaunchProperties, ParameterSource},
    call::{call_context::CallContext, kernel_info},
    error::CudaResult,
    rpc::request::Request,
};

/// Adds the kernel parameters to `request` and sends it.
#[inline(always)]
unsafe fn send_launch(
    cx: &CallContext,
    mut request: Request,
    function: Function,
    mut properties: LaunchProperties,
    source: ParameterSource,
) -> CudaResult {
    let kernel = match kernel_info::get_kernel(cx, function) {
        Ok(kernel) => kernel,
        // The driver has its own errors for a null handle or a missing context. Without parameters it cannot launch.
        Err(status) if function.0 == 0 || !cx.can_skip_validation(&request) => {
            return cx.wait(request).and(Err(status));
        }
        Err(status) => return Err(status),
    };
    properties.key.context = request.frame.header.context;
    let parameter_form = launch_arguments::pack_parameters(&mut request.frame, &kernel, source)?;
    if parameter_form == 0 {
        request.launched_kernel = Some(function);
    } else {
        properties.add_to_key(parameter_form);
    }
    if properties.key.options_digest != 0 && cx.worker.captures.is_any_active() {
        // Not every launch attribute can be captured.
        properties.add_to_key("capture");
    }
    let is_validated = properties.is_grid_valid(&kernel) && kernel.is_launch_validated(&properties.key);
    let kernel_epoch = kernel.epoch;
    drop(kernel);

    if is_validated && !properties.must_wait {
        return cx.post_if(request, true);
    }
    if properties.must_wait {
        cx.worker.graphs.mark_untracked_event();
        request = request.with_full_ordering();
    }
    cx.wait(request)?;
    cx.worker.kernels.mark_launch_validated(function, kernel_epoch, properties.key);
    Ok(())
}

#[inline]
pub unsafe fn launch_kernel(cx: &CallContext, call: cuLaunchKernel) -> CudaResult {
    let (grid, block) = ([call.grid_x, call.grid_y, call.grid_z], [call.block_x, call.block_y, call.block_z]);
    let source = ParameterSource {
        pointers: call.parameters.0,
        pointers_slot: slot!(cuLaunchKernel, parameters),
        extra: call.extra.0,
        extra_slot: slot!(cuLaunchKernel, extra),
    };
    send_launch(cx, cx.build_request(call)?, call.function, LaunchProperties::new(grid, block, call.shared), source)
}

pub unsafe fn launch_with_config(cx: &CallContext, call: cuLaunchKernelEx) -> CudaResult {
    let config = call.config.read()?;
    let stream = cx.resolve_stream(config.stream)?;
    let mut request = cx.build_request(call)?;
    cx.set_stream(&mut request, stream);
    let properties =
        launch_arguments::pack_config(&mut request.frame, slot!(cuLaunchKernelEx, config), &config, stream)?;
    let source = ParameterSource {
        pointers: call.parameters.0,
        pointers_slot: slot!(cuLaunchKernelEx, parameters),
        extra: call.extra.0,
        extra_slot: slot!(cuLaunchKernelEx, extra),
    };
    send_launch(cx, request, call.function, properties, source)
}

pub unsafe fn launch_cooperative(cx: &CallContext, call: cuLaunchCooperativeKernel) -> CudaResult {
    let (grid, block) = ([call.grid_x, call.grid_y, call.grid_z], [call.block_x, call.block_y, call.block_z]);
    let mut properties = LaunchProperties::new(grid, block, call.shared);
    // The whole grid must be resident on the GPU at once.
    properties.add_to_key(grid);
    let source = ParameterSource::from_pointers(call.parameters.0, slot!(cuLaunchCooperativeKernel, parameters));
    send_launch(cx, cx.build_request(call)?, call.function, properties, source)
}

pub unsafe fn launch_multi_device(cx: &CallContext, call: cuLaunchCooperativeKernelMultiDevice) -> CudaResult {
    let (launches, mut request) = (call.launches.slice(call.count as usize)?, cx.build_request(call)?);
    let array = request.frame.add_input(
        slot!(cuLaunchCooperativeKernelMultiDevice, launches),
        call.launches.0,
        launches.len(),
    )?;
    for (offset, launch) in (array.unwrap_or(0)..).step_by(size_of::<DeviceLaunch>()).zip(launches) {
        let source = ParameterSource::from_pointers(launch.parameters, offset + offset_of!(DeviceLaunch, parameters));
        launch_arguments::pack_parameters(&mut request.frame, &*kernel_info::get_kernel(cx, launch.function)?, source)?;
    }
    cx.wait(request)
}
