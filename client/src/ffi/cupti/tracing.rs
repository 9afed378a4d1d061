//! Starts and ends this process's part of `outboard run --trace`.

use std::{path::Path, sync::Once};

use crate::{
    ffi::{cupti::redirect, entry, globals::PROFILER},
    profiling::{library, profiler::Profiler},
};

/// Starts tracing to the file that `OUTBOARD_TRACE` names, if it is set. The workers must be connected.
pub fn start_from_environment(get_cuda_version: fn() -> i32) {
    extern "C" fn finish_trace() {
        let _ = entry::serve_table_function(|cx| {
            PROFILER.wait().collector.finish_trace(cx);
            Ok(())
        });
    }
    static STARTED: Once = Once::new();
    let Some(path) = std::env::var_os("OUTBOARD_TRACE").filter(|path| !path.is_empty()) else { return };
    STARTED.call_once(|| {
        library::load_installed_library(get_cuda_version());
        redirect::redirect_loaded_libraries();
        let _ = entry::serve_table_function(|cx| {
            PROFILER.get_or_init(Profiler::default).collector.start_trace(cx, Path::new(&path));
            // SAFETY: the library is never unloaded.
            unsafe { libc::atexit(finish_trace) };
            Ok(())
        });
    });
}
