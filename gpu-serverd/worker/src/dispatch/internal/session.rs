//! Internal calls that set up and synchronize a session.

use outboard_calls::table::*;

use crate::{error::CudaResult, services::Services};

pub unsafe fn get_trampolines(services: &Services, call: outboardAttach) -> CudaResult {
    // SAFETY: the output is part of the request.
    unsafe { call.trampolines.write(services.trampolines) }
}

/// The scheduler provides the ordering, so the handler only has to reply.
pub unsafe fn complete_fence(_: &Services, _: outboardFence) -> CudaResult {
    Ok(())
}

pub unsafe fn resume_stream(services: &Services, call: outboardResume) -> CudaResult {
    services.callbacks.resume_stream(call.token);
    Ok(())
}

pub unsafe fn release_spare_context(services: &Services, _: outboardReleaseSpare) -> CudaResult {
    services.spare_context.release()
}

pub unsafe fn set_client_process(services: &Services, call: outboardSetClientProcess) -> CudaResult {
    // SAFETY: the input is part of the request.
    let process = unsafe { call.process.read() }?;
    services.tenant.client_process.get_or_init(|| process);
    services.tenant.publish_client_process();
    Ok(())
}

pub unsafe fn list_workers(services: &Services, call: outboardListWorkers) -> CudaResult {
    let workers = services.nvml_view.list_workers(call.device)?.into_iter().take(call.capacity);
    // SAFETY: the output has `call.capacity` elements.
    unsafe { call.workers.write_elements(workers) }
}
