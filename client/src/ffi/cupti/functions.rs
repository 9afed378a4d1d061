//! The replacements for CUPTI's activity and callback functions.

use std::{ffi::CStr, panic::AssertUnwindSafe, sync::atomic::Ordering::Relaxed};

use outboard_calls::{
    Call, Out, Stream,
    activity::{self, CALLBACK_ID_LIMIT, domain, kind},
    table::outboardCallCupti,
    types::{Context, Handle},
};

use crate::{
    api::context,
    call::{call_context::CallContext, resource_callbacks},
    error::{CuptiError, CuptiResult},
    ffi::{
        cupti::runtime_hooks,
        globals::{self, PROCESS, PROFILER},
    },
    profiling::{
        activity::{ActivityBuffers, ClockFunction, CompleteFunction, RequestFunction},
        profiler::Profiler,
        remote_cupti::{self, Argument},
    },
    state::subscriber::CallbackFunction,
};

/// `CUPTI_EXTERNAL_CORRELATION_KIND_SIZE`.
const EXTERNAL_KIND_LIMIT: u32 = 6;
const SYSTEM_THREAD_IDS: u32 = 1;

/// A function's name, and the address of its replacement.
type Replacement = (&'static str, usize);

/// Evaluates to a `Replacement` for each function. A body returns a `CuptiResult`.
macro_rules! replace_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {{
        $(#[allow(non_snake_case, reason = "the functions have CUPTI's names")]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let result = std::panic::catch_unwind(AssertUnwindSafe(|| -> CuptiResult { $body }));
            let code = result.unwrap_or(Err(CuptiError::UNKNOWN)).err().map_or(0, |error| error.0);
            if code != 0 && stringify!($name) != "cuptiGetLastError" {
                globals::get_thread_state().profile.last_error.set(code);
            }
            code
        })*
        vec![$((stringify!($name), $name as *const () as usize),)*]
    }};
}

macro_rules! refuse_functions {
    ($($name:ident),*) => {
        replace_functions!($(fn $name() { Err(report_unsupported(stringify!($name))) })*)
    };
}

pub fn list_replacements() -> Vec<Replacement> {
    let refused = refuse_functions!(
        cuptiActivityConfigureUnifiedMemoryCounter,
        cuptiActivityDisableContext,
        cuptiActivityEnableAndDump,
        cuptiActivityEnableContext,
        cuptiActivityEnableDeviceGraph,
        cuptiActivityEnableLaunchAttributes,
        cuptiActivityEnableRawTimestamps,
        cuptiActivityFlushPeriod,
        cuptiEnableAllDomains
    );
    [refused, list_callback_functions(), list_activity_functions(), list_query_functions()].concat()
}

fn get_profiler() -> &'static Profiler {
    PROFILER.wait()
}

fn get_buffers() -> &'static ActivityBuffers {
    &get_profiler().collector.buffers
}

fn report_unsupported(feature: &str) -> CuptiError {
    PROCESS
        .report_unsupported(feature, "only calls, kernels, copies, memsets and synchronizations can be profiled")
        .into()
}

/// Like NVIDIA's CUPTI, initializes the driver if the application has not.
unsafe fn create_call_context<'a>() -> CuptiResult<CallContext<'a>> {
    globals::initialize_workers()?;
    Ok(globals::create_call_context(outboardCallCupti::INFO.id, Stream::LEGACY)?)
}

/// Must follow each change to the callbacks and records that are enabled.
fn apply_selection() {
    get_profiler().update_activation(&PROCESS);
    runtime_hooks::select_reported_calls(|id| {
        PROCESS.subscriber.is_enabled(domain::RUNTIME_API, id) || get_buffers().is_function_recorded(kind::RUNTIME, id)
    });
}

unsafe fn set_activity_kind(record_kind: u32, is_enabled: bool) -> CuptiResult {
    // The application's threads incur none of the overheads that CUPTI has records for.
    let is_local = [kind::DRIVER, kind::RUNTIME, kind::EXTERNAL_CORRELATION, kind::OVERHEAD].contains(&record_kind);
    if !is_local && activity::find_layout(record_kind).is_none() {
        return if is_enabled {
            Err(report_unsupported(&format!("CUPTI's activity kind {record_kind}")))
        } else {
            Ok(())
        };
    }
    let cx = create_call_context()?;
    get_buffers().set_kind(record_kind, is_enabled);
    let result = get_profiler().collector.update_remote_kinds(&cx);
    if result.is_err() {
        get_buffers().set_kind(record_kind, false);
    }
    apply_selection();
    result
}

fn set_recorded_function(record_kind: u32, callback_id: u32, is_enabled: u8) -> CuptiResult {
    get_buffers().set_function(record_kind, callback_id, is_enabled != 0);
    apply_selection();
    Ok(())
}

/// Enables or disables `callback_id`, or with `None` every callback of `callback_domain`.
unsafe fn set_callback(callback_domain: u32, callback_id: Option<u32>, is_enabled: bool) -> CuptiResult {
    match (callback_domain, callback_id) {
        (domain::DRIVER_API | domain::RUNTIME_API, _) => {}
        (domain::RESOURCE, Some(resource_callbacks::CONTEXT_CREATED..=resource_callbacks::STREAM_DESTROY_STARTING)) => {
        }
        (domain::RESOURCE, Some(id)) if resource_callbacks::GRAPH_CALLBACKS.contains(&id) => {
            let remotes = get_profiler().collector.get_remotes(&create_call_context()?)?;
            remotes.iter().try_for_each(|(cx, remote)| remote.set_resource_callback(cx, id, is_enabled))?;
        }
        _ if !is_enabled => {}
        (_, Some(id)) => return Err(report_unsupported(&format!("CUPTI's callback {id} of domain {callback_domain}"))),
        (_, None) => return Err(report_unsupported(&format!("CUPTI's whole callback domain {callback_domain}"))),
    }
    let callback_ids = callback_id.map_or(1..=CALLBACK_ID_LIMIT, |id| id..=id);
    PROCESS.subscriber.set_enabled(callback_domain, callback_ids, is_enabled).map(|()| apply_selection())
}

unsafe fn subscribe(handle: Out<usize>, function: Option<CallbackFunction>, user_data: usize) -> CuptiResult {
    // The CUDA runtime releases its contexts at exit, after the static objects that `function` uses are destroyed.
    // Exit handlers run in reverse order, so this one precedes the destructors of all objects that exist now.
    extern "C" fn unsubscribe_at_exit() {
        let _ = PROCESS.subscriber.unsubscribe();
    }
    libc::atexit(unsubscribe_at_exit);
    handle.write(std::ptr::from_ref(&PROCESS.subscriber) as usize)?;
    PROCESS.subscriber.subscribe(function.ok_or(CuptiError::INVALID_PARAMETER)?, user_data)
}

unsafe fn unsubscribe() -> CuptiResult {
    let mut graph_callbacks = resource_callbacks::GRAPH_CALLBACKS
        .into_iter()
        .filter(|&id| PROCESS.subscriber.is_enabled(domain::RESOURCE, id));
    let result = graph_callbacks.try_for_each(|id| set_callback(domain::RESOURCE, Some(id), false));
    PROCESS.subscriber.unsubscribe().map(|()| apply_selection()).and(result)
}

/// Calls `name` in every worker with an attribute, the address of its size, and the address of its value.
unsafe fn access_attribute(name: &CStr, attribute: u32, len: Out<usize>, value: Out<u8>) -> CuptiResult {
    let (len, value) =
        (len.0.as_mut().ok_or(CuptiError::INVALID_PARAMETER)?, value.0.as_mut().ok_or(CuptiError::INVALID_PARAMETER)?);
    for (cx, _) in get_profiler().collector.get_remotes(&create_call_context()?)? {
        let value = Argument::Buffer(std::slice::from_raw_parts_mut(value, *len));
        let len = Argument::Buffer(zerocopy::IntoBytes::as_mut_bytes(len));
        remote_cupti::call_function(&cx, name, [Argument::Value(attribute as usize), len, value])?;
    }
    Ok(())
}

/// Calls `name` with `value` in every worker.
unsafe fn set_option(name: &CStr, value: u8) -> CuptiResult {
    let remotes = get_profiler().collector.get_remotes(&create_call_context()?)?;
    remotes.iter().try_for_each(|(cx, _)| remote_cupti::call_function(cx, name, [Argument::Value(value.into())]))
}

/// Writes the ID that the function `name` gives to a graph, a node or an executable graph.
unsafe fn get_graph_id<T: TryFrom<u64>>(name: &CStr, handle: Handle, output: Out<T>) -> CuptiResult {
    let cx = create_call_context()?;
    let known = cx.thread.profile.graph_ids.borrow().iter().find(|(other, _)| *other == handle).map(|&(_, id)| id);
    let query_worker = || {
        get_profiler().collector.load_remotes(&cx)?;
        remote_cupti::query_integer(
            &cx.find_foreign_owner(handle).map_or(cx, |owner| cx.with_worker(owner)),
            name,
            [handle],
        )
    };
    Ok(output.write(known.map_or_else(query_worker, Ok)?.try_into().map_err(|_| CuptiError::UNKNOWN)?)?)
}

fn list_callback_functions() -> Vec<Replacement> {
    replace_functions!(
        fn cuptiSubscribe_v2() {
            // After this error, callers fall back to `cuptiSubscribe`.
            Err(PROCESS.report_unsupported("cuptiSubscribe_v2", "only cuptiSubscribe is").into())
        }

        fn cuptiSubscribe(handle: Out<usize>, function: Option<CallbackFunction>, user_data: usize) {
            subscribe(handle, function, user_data)
        }
        fn cuptiUnsubscribe(_handle: usize) {
            unsubscribe()
        }
        fn cuptiEnableCallback(is_enabled: u32, _handle: usize, callback_domain: u32, id: u32) {
            set_callback(callback_domain, Some(id), is_enabled != 0)
        }
        fn cuptiEnableDomain(is_enabled: u32, _handle: usize, callback_domain: u32) {
            set_callback(callback_domain, None, is_enabled != 0)
        }
        fn cuptiGetCallbackState(is_enabled: Out<u32>, _handle: usize, callback_domain: u32, id: u32) {
            Ok(is_enabled.write(PROCESS.subscriber.is_enabled(callback_domain, id).into())?)
        }
        fn cuptiFinalize() {
            let _ = unsubscribe();
            let mut enabled_kinds =
                (0..u64::BITS).filter(|record_kind| get_buffers().enabled_kinds() >> record_kind & 1 == 1);
            enabled_kinds.try_for_each(|record_kind| set_activity_kind(record_kind, false))
        }
    )
}

fn list_activity_functions() -> Vec<Replacement> {
    replace_functions!(
        fn cuptiActivityEnable(record_kind: u32) {
            set_activity_kind(record_kind, true)
        }
        fn cuptiActivityDisable(record_kind: u32) {
            set_activity_kind(record_kind, false)
        }
        fn cuptiActivityEnableDriverApi(id: u32, is_enabled: u8) {
            set_recorded_function(kind::DRIVER, id, is_enabled)
        }
        fn cuptiActivityEnableRuntimeApi(id: u32, is_enabled: u8) {
            set_recorded_function(kind::RUNTIME, id, is_enabled)
        }
        fn cuptiActivityEnableLatencyTimestamps(is_enabled: u8) {
            set_option(c"cuptiActivityEnableLatencyTimestamps", is_enabled)
        }
        fn cuptiActivityEnableAllSyncRecords(is_enabled: u8) {
            set_option(c"cuptiActivityEnableAllSyncRecords", is_enabled)
        }
        fn cuptiActivityEnableHWTrace(is_enabled: u8) {
            set_option(c"cuptiActivityEnableHWTrace", is_enabled)
        }
        fn cuptiActivityEnableCudaEventDeviceTimestamps(is_enabled: u8) {
            set_option(c"cuptiActivityEnableCudaEventDeviceTimestamps", is_enabled)
        }
        fn cuptiActivityGetAttribute(attribute: u32, len: Out<usize>, value: Out<u8>) {
            access_attribute(c"cuptiActivityGetAttribute", attribute, len, value)
        }
        fn cuptiActivitySetAttribute(attribute: u32, len: Out<usize>, value: Out<u8>) {
            access_attribute(c"cuptiActivitySetAttribute", attribute, len, value)
        }
        fn cuptiActivityRegisterCallbacks(request: Option<RequestFunction>, complete: Option<CompleteFunction>) {
            let (request, complete) = request.zip(complete).ok_or(CuptiError::INVALID_PARAMETER)?;
            get_buffers().set_callbacks(request, complete);
            Ok(())
        }
        fn cuptiActivityRegisterTimestampCallback(clock: Option<ClockFunction>) {
            clock.map(|clock| get_buffers().set_clock(clock)).ok_or(CuptiError::INVALID_PARAMETER)
        }
        fn cuptiActivityFlushAll(flags: u32) {
            get_buffers().has_callbacks().then_some(()).ok_or(CuptiError::INVALID_OPERATION)?;
            get_profiler().collector.collect(&create_call_context()?, Some(flags)).map(|()| get_buffers().flush())
        }
        fn cuptiActivityGetNumDroppedRecords(_context: Context, _stream: u32, count: Out<u64>) {
            let remotes = get_profiler().collector.list_loaded_remotes(&create_call_context()?);
            let remote_counts = remotes
                .iter()
                .map(|(cx, _)| remote_cupti::query_integer(cx, c"cuptiActivityGetNumDroppedRecords", [0, 0]));
            Ok(count.write(
                remote_counts.sum::<CuptiResult<u64>>()? + get_buffers().dropped_count.swap(0, Relaxed) as u64,
            )?)
        }
        fn cuptiActivityGetNextRecord(buffer: usize, valid_bytes: usize, record: Out<usize>) {
            let next = match record.read()? {
                0 => buffer,
                previous => {
                    previous
                        + get_buffers().get_record_size(*(previous as *const u32)).ok_or(CuptiError::INVALID_KIND)?
                }
            };
            if next < buffer + valid_bytes { Ok(record.write(next)?) } else { Err(CuptiError::MAX_LIMIT_REACHED) }
        }
        fn cuptiActivityPushExternalCorrelationId(external_kind: u32, id: u64) {
            let mut ids = globals::get_thread_state().profile.external_ids.borrow_mut();
            (1..EXTERNAL_KIND_LIMIT)
                .contains(&external_kind)
                .then(|| ids.push((external_kind, id)))
                .ok_or(CuptiError::INVALID_PARAMETER)
        }
        fn cuptiActivityPopExternalCorrelationId(external_kind: u32, last_id: Out<u64>) {
            let mut ids = globals::get_thread_state().profile.external_ids.borrow_mut();
            let index =
                ids.iter().rposition(|&(other_kind, _)| other_kind == external_kind).ok_or(CuptiError::QUEUE_EMPTY)?;
            last_id.write_if_non_null(ids.remove(index).1);
            Ok(())
        }
    )
}

fn list_query_functions() -> Vec<Replacement> {
    replace_functions!(
        fn cuptiGetCallbackName(api_domain: u32, id: u32, name: Out<usize>) {
            Ok(name
                .write(get_profiler().get_callback_name(&create_call_context()?, api_domain, id)?.as_ptr() as usize)?)
        }
        fn cuptiGetResultString(code: u32, text: Out<usize>) {
            let query_worker = || -> CuptiResult<usize> {
                let (cx, remote) = get_profiler().collector.get_remotes(&create_call_context()?)?[0];
                let address = remote_cupti::query_integer(&cx, c"cuptiGetResultString", [code as usize])?;
                Ok(remote.copy_string(&cx, zerocopy::transmute!(address))?)
            };
            // The error may be that no worker runs CUPTI.
            Ok(text.write(
                query_worker().unwrap_or_else(|_| PROCESS.intern_string(format!("CUPTI error {code}").as_bytes())),
            )?)
        }
        fn cuptiGetLastError() {
            CuptiError::check(globals::get_thread_state().profile.last_error.take())
        }
        fn cuptiGetTimestamp(timestamp: Out<u64>) {
            Ok(timestamp.write(get_buffers().read_clock())?)
        }
        fn cuptiSetThreadIdType(id_type: u32) {
            get_buffers().uses_system_thread_ids.store(id_type == SYSTEM_THREAD_IDS, Relaxed);
            Ok(())
        }
        fn cuptiGetThreadIdType(id_type: Out<u32>) {
            Ok(id_type.write(get_buffers().uses_system_thread_ids.load(Relaxed).into())?)
        }
        fn cuptiGetDeviceId(handle: Context, device: Out<i32>) {
            Ok(device.write(context::resolve_context(&create_call_context()?, handle)?.device())?)
        }
        fn cuptiGetContextId(handle: Context, id: Out<u32>) {
            let cx = create_call_context()?;
            Ok(id.write(get_profiler().get_context_id(&cx, context::find_context(&cx, handle)?)?)?)
        }
        fn cuptiGetStreamIdEx(handle: Context, stream: Stream, is_per_thread: u8, id: Out<u32>) {
            let cx = create_call_context()?;
            get_profiler().collector.get_remotes(&cx)?;
            let cx = cx.with_context(context::resolve_context(&cx, handle)?);
            let stream = cx.resolve_stream(if stream == Stream::DEFAULT && is_per_thread != 0 {
                Stream::PER_THREAD
            } else {
                stream
            })?;
            let [stream_id, _] =
                zerocopy::transmute!(remote_cupti::query_integer(&cx, c"cuptiGetStreamIdEx", [handle, stream.0, 0])?);
            Ok(id.write(stream_id)?)
        }
        fn cuptiGetGraphId(graph: Handle, id: Out<u32>) {
            get_graph_id(c"cuptiGetGraphId", graph, id)
        }
        fn cuptiGetGraphExecId(exec: Handle, id: Out<u32>) {
            get_graph_id(c"cuptiGetGraphExecId", exec, id)
        }
        fn cuptiGetGraphNodeId(node: Handle, id: Out<u64>) {
            get_graph_id(c"cuptiGetGraphNodeId", node, id)
        }
    )
}
