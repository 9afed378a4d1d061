//! The undocumented table through which the CUDA runtime reports its own calls to a profiler.

use std::{
    ffi::c_char,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use outboard_calls::{
    Function, Out,
    activity::{CALLBACK_ID_LIMIT, domain},
};

use crate::{
    ffi::{entry, globals::PROFILER},
    profiling::profiler::ApiCall,
};

/// The runtime reports a call if the flag for its callback ID is not 0.
static CALL_FLAGS: [AtomicU32; CALLBACK_ID_LIMIT as usize] = [const { AtomicU32::new(0) }; _];

/// What the runtime passes before and after a call.
#[repr(C)]
pub struct RuntimeCall {
    size_and_ids: [usize; 4],
    correlation_data: *mut u64,
    result: *const u32,
    name: *const c_char,
    parameters: *const u8,
    context_and_stream: [usize; 2],
    callback_id: u32,
    has_returned: u32,
    function: Function,
}

pub fn select_reported_calls(is_reported: impl Fn(u32) -> bool) {
    (0..).zip(&CALL_FLAGS).for_each(|(callback_id, flag)| flag.store(is_reported(callback_id).into(), Relaxed));
}

unsafe fn write_flags(address: Out<usize>, count: Out<usize>, flags: &'static [AtomicU32]) {
    address.write_if_non_null(flags.as_ptr() as usize);
    count.write_if_non_null(flags.len());
}

pub unsafe extern "C" fn get_call_flags(address: Out<usize>, count: Out<usize>) {
    write_flags(address, count, &CALL_FLAGS);
}

/// These flags request callbacks for debuggers, and stay 0.
pub unsafe extern "C" fn get_tool_flags(address: Out<usize>, count: Out<usize>) {
    static FLAGS: [AtomicU32; 14] = [const { AtomicU32::new(0) }; _];
    write_flags(address, count, &FLAGS);
}

pub unsafe extern "C" fn report_runtime_call(_: u32, call: &RuntimeCall) {
    let RuntimeCall { callback_id, name, parameters, result, correlation_data, function, .. } = *call;
    let api_call =
        ApiCall { domain: domain::RUNTIME_API, callback_id, name, parameters, result, correlation_data, function };
    let _ = entry::serve_table_function(|cx| {
        match PROFILER.get().filter(|_| !cx.thread.profile.is_in_callback.get()) {
            Some(profiler) if call.has_returned == 0 => _ = profiler.enter_call(cx, &api_call),
            Some(profiler) => profiler.exit_call(cx, &api_call),
            None => {}
        }
        Ok(())
    });
}
