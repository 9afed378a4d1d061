//! The handlers of calls that work before `cuInit`.

use outboard_calls::{
    Call, Out, Status, Stream,
    table::{cuDriverGetVersion, cuGetErrorName, cuGetErrorString, cuInit},
};

use crate::{
    call::remote,
    error::CudaResult,
    ffi::{
        cupti::{redirect, tracing},
        entry::PreInit,
        globals::{self, CONNECTOR, PROCESS},
    },
};

/// The newest CUDA version whose calls are all in the table.
const CUDA_VERSION: i32 = 13050;

pub unsafe fn initialize(_: &PreInit, call: cuInit) -> CudaResult {
    if call.flags != 0 {
        return Err(Status::INVALID_VALUE);
    }
    redirect::redirect_loaded_libraries();
    globals::initialize_workers()?;
    tracing::start_from_environment(get_supported_version);
    Ok(())
}

/// Returns the newest CUDA version that both the client and the servers support. If no server is reachable it is the
/// client's, so that the CUDA runtime proceeds to `cuInit` and reports the real cause.
pub fn get_supported_version() -> i32 {
    *PROCESS
        .driver_version
        .get_or_init(|| CONNECTOR.query_server_version().map_or(CUDA_VERSION, |version| version.min(CUDA_VERSION)))
}

pub unsafe fn get_driver_version(_: &PreInit, call: cuDriverGetVersion) -> CudaResult {
    call.version.write(get_supported_version())
}

/// Writes the driver's string for `error` to `output`. Without a connection, it writes the error's name instead.
unsafe fn get_error_text<C: Call>(
    error: i32,
    output: Out<usize>,
    make_call: impl FnOnce(Out<usize>) -> C,
) -> CudaResult {
    let key = (C::INFO.id, error);
    let cached = PROCESS.error_strings.lock().get(&key).copied();
    let fetch_text = || remote::query_string(&globals::create_call_context(C::INFO.id, Stream::LEGACY)?, make_call);
    match cached.map_or_else(fetch_text, Ok) {
        Ok(text) => {
            PROCESS.error_strings.lock().insert(key, text);
            output.write(text)
        }
        Err(Status::INVALID_VALUE) => output.write(0).and(Err(Status::INVALID_VALUE)),
        Err(_) => output.write(PROCESS.intern_string(Status(error).to_string().as_bytes())),
    }
}

pub unsafe fn get_error_name(_: &PreInit, call: cuGetErrorName) -> CudaResult {
    get_error_text(call.error, call.text, |text| cuGetErrorName { text, ..call })
}

pub unsafe fn get_error_string(_: &PreInit, call: cuGetErrorString) -> CudaResult {
    get_error_text(call.error, call.text, |text| cuGetErrorString { text, ..call })
}
