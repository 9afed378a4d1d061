//! The code between an exported function and its handler: statistics, profiling, routing, panic handling and logging.

use std::panic::AssertUnwindSafe;

use outboard_calls::{Call, CallInfo, Class, Status, Stream, Symbol, table::cuGetExportTable};

use crate::{
    call::call_context::CallContext,
    error::CudaResult,
    ffi::globals::{self, PROCESS, PROFILER, STATS},
    multi_worker::routing,
    profiling::profiler::Profiler,
};

/// Describes one exported symbol.
pub struct EntryPoint {
    pub info: &'static CallInfo,
    pub symbol: &'static str,
    /// What a null stream means to the symbol.
    pub default_stream: Stream,
}

impl EntryPoint {
    pub const fn new(info: &'static CallInfo, symbol: &'static str) -> Self {
        Self {
            info,
            symbol,
            default_stream: if Symbol::is_per_thread(symbol) { Stream::PER_THREAD } else { Stream::LEGACY },
        }
    }
}

/// The type of a handler's first parameter: [`CallContext`], or [`PreInit`] for a call that works before `cuInit`.
pub trait HandlerContext: Sized {
    /// `arguments` points to the call's argument structure, which routing may modify.
    unsafe fn create(entry: &EntryPoint, arguments: *mut u8) -> CudaResult<Self>;

    /// Runs after a call of class `blocking`.
    fn finish_blocking_call(&self) {}
}

/// The context of a handler that needs no connection.
pub struct PreInit;

impl HandlerContext for PreInit {
    unsafe fn create(_: &EntryPoint, _: *mut u8) -> CudaResult<Self> {
        Ok(Self)
    }
}

impl HandlerContext for CallContext<'_> {
    #[inline(always)]
    unsafe fn create(entry: &EntryPoint, arguments: *mut u8) -> CudaResult<Self> {
        let cx = globals::create_call_context(entry.info.id, entry.default_stream)?;
        if cx.workers.needs_routing { routing::route_arguments(&cx, entry.info, arguments) } else { Ok(cx) }
    }

    fn finish_blocking_call(&self) {
        self.reclaim_arenas();
    }
}

/// Receives the address of its call's argument structure.
type Handler<T> = unsafe fn(&T, *mut u8) -> CudaResult;

/// Serves one call of the symbol `entry`. Local calls are short enough for a function call to matter, so they get an
/// inlined copy of the common code. All others share one.
#[inline(always)]
pub unsafe fn serve_call<T: HandlerContext>(entry: &EntryPoint, arguments: *mut u8, handler: Handler<T>) -> Status {
    if let Some(profiler) = PROFILER.get().filter(|profiler| profiler.observes_class(|| &PROCESS, entry.info.class)) {
        run_observed_handler(profiler, entry, arguments, handler)
    } else if entry.info.class == Class::local {
        run_handler(entry, arguments, handler)
    } else {
        run_handler_outlined(entry, arguments, handler)
    }
}

#[cold]
#[inline(never)]
unsafe fn run_observed_handler<T: HandlerContext>(
    profiler: &'static Profiler,
    entry: &EntryPoint,
    arguments: *mut u8,
    handler: Handler<T>,
) -> Status {
    let run = || run_handler_outlined(entry, arguments, handler);
    let Ok(cx) = globals::create_call_context(entry.info.id, entry.default_stream) else { return run() };
    catch_panic(|| profiler.observe_driver_call(&cx, (entry.info, entry.symbol), arguments, &run).into_result())
}

#[inline(never)]
unsafe fn run_handler_outlined<T: HandlerContext>(
    entry: &EntryPoint,
    arguments: *mut u8,
    handler: Handler<T>,
) -> Status {
    run_handler(entry, arguments, handler)
}

#[inline(always)]
unsafe fn run_handler<T: HandlerContext>(entry: &EntryPoint, arguments: *mut u8, handler: Handler<T>) -> Status {
    STATS.record_call(entry.info.id);
    let status = catch_panic(|| {
        let context = T::create(entry, arguments)?;
        let result = handler(&context, arguments);
        if entry.info.class == Class::blocking {
            context.finish_blocking_call();
        }
        result
    });
    let level =
        if matches!(status, Status::SUCCESS | Status::NOT_READY) { log::Level::Trace } else { log::Level::Debug };
    if log::log_enabled!(level) {
        log_call(level, entry.symbol, status);
    }
    status
}

#[cold]
#[inline(never)]
fn log_call(level: log::Level, symbol: &str, status: Status) {
    log::log!(level, "{symbol} = {status}");
}

/// Runs `body`, and turns a panic into `CUDA_ERROR_UNKNOWN` so that it does not cross the C boundary.
#[inline(always)]
pub fn catch_panic(body: impl FnOnce() -> CudaResult) -> Status {
    std::panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Status::UNKNOWN)).into()
}

/// Serves a function of an export table that needs a connection.
#[inline(always)]
pub fn serve_table_function(body: impl FnOnce(&CallContext) -> CudaResult) -> Status {
    // SAFETY: `body` cannot keep the context.
    catch_panic(|| body(&unsafe { globals::create_call_context(cuGetExportTable::INFO.id, Stream::LEGACY) }?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_becomes_an_error_status() {
        assert_eq!(catch_panic(|| std::panic::resume_unwind(Box::new(()))), Status::UNKNOWN);
    }
}
