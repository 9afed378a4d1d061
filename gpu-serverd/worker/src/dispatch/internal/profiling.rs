//! Internal calls through which the client drives CUPTI.

use outboard_calls::{Status, activity::CALLBACK_ID_LIMIT, table::*};

use crate::{error::CudaResult, services::Services};

pub unsafe fn load_cupti(services: &Services, call: outboardLoadCupti) -> CudaResult {
    // SAFETY: the client has written `call.len` bytes to the arena, the outputs are part of the request, and the
    // services last as long as the process.
    unsafe {
        let image = std::slice::from_raw_parts(call.image as _, call.len);
        call.result.write(services.profiler.load(image, call.subscriber.0))
    }
}

pub unsafe fn call_cupti(services: &Services, call: outboardCallCupti) -> CudaResult {
    let cupti = services.profiler.get_cupti().ok_or(Status::NOT_INITIALIZED)?;
    let arguments = [call.first, call.second, call.third, call.fourth].map(|argument| argument.0 as usize);
    // SAFETY: the client knows the function's signature, and the other pointers refer to the request.
    unsafe { call.result.write(cupti.call(call.name.read()?, arguments)) }
}

pub unsafe fn take_activity(services: &Services, call: outboardTakeActivity) -> CudaResult {
    let cupti = services.profiler.get_cupti().ok_or(Status::NOT_INITIALIZED)?;
    // SAFETY: the output is part of the request.
    unsafe { call.records.write(services.profiler.take_activity(cupti)) }
}

pub unsafe fn take_graph_events(services: &Services, call: outboardTakeGraphEvents) -> CudaResult {
    let events = services.profiler.take_graph_events(call.thread, call.capacity);
    // SAFETY: the output has `call.capacity` elements.
    unsafe { call.events.write_elements(events) }
}

pub unsafe fn list_callback_names(services: &Services, call: outboardListCallbackNames) -> CudaResult {
    let cupti = services.profiler.get_cupti().ok_or(Status::NOT_INITIALIZED)?;
    let names = (0..CALLBACK_ID_LIMIT).flat_map(|id| cupti.get_callback_name(call.domain, id).to_bytes_with_nul());
    // SAFETY: the output has `call.capacity` bytes.
    unsafe { call.names.write_elements(names.copied().take(call.capacity)) }
}
