//! Observes the application's calls: assigns correlation IDs, makes CUPTI's callbacks, and records spans and activity.

use std::{
    ffi::{CStr, c_char},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use outboard_calls::{
    CallInfo, Class, Function, Role, Status,
    activity::{domain, kind},
    table::{cuFuncGetName, cuKernelGetName},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{
    call::{call_context::CallContext, dispatch, resource_callbacks},
    error::{CuptiError, CuptiResult},
    profiling::{activity::ApiRecord, collector::Collector, remote_cupti},
    state::{
        contexts::{ContextGeneration, ContextState},
        process::ProcessState,
        subscriber::ApiCallbackData,
        timeline::read_monotonic_clock,
    },
};

/// A call of the driver or of the CUDA runtime.
pub struct ApiCall {
    pub domain: u32,
    /// 0 if CUPTI does not know the function.
    pub callback_id: u32,
    pub name: *const c_char,
    pub parameters: *const u8,
    /// Null for the runtime's functions that return no status.
    pub result: *const u32,
    /// A word that the application's callbacks for this call share.
    pub correlation_data: *mut u64,
    /// The kernel that the call launches, or 0.
    pub function: Function,
}

impl ApiCall {
    fn get_record_kind(&self) -> u32 {
        if self.domain == domain::DRIVER_API { kind::DRIVER } else { kind::RUNTIME }
    }
}

struct CallbackNames {
    /// By callback ID.
    driver: Vec<&'static CStr>,
    runtime: Vec<&'static CStr>,
    driver_ids: FxHashMap<&'static [u8], u32>,
}

#[derive(Default)]
pub struct Profiler {
    pub collector: Collector,
    /// The application has enabled a callback or a kind of record.
    is_cupti_active: AtomicBool,
    last_correlation_id: AtomicU32,
    callback_names: OnceLock<CuptiResult<CallbackNames>>,
    context_ids: Mutex<Vec<(ContextGeneration, u32)>>,
}

impl Profiler {
    /// Must follow each change to what the application has enabled.
    pub fn update_activation(&self, process: &ProcessState) {
        let is_active = self.collector.buffers.is_anything_enabled() || process.subscriber.has_enabled_callbacks();
        self.is_cupti_active.store(is_active, Relaxed);
    }

    /// Whether calls of `class` must pass through [`Self::observe_driver_call`]. A trace leaves out local calls.
    #[inline]
    pub fn observes_class(&self, process: impl FnOnce() -> &'static ProcessState, class: Class) -> bool {
        self.is_cupti_active.load(Relaxed) || class != Class::local && process().timeline.is_enabled()
    }

    /// Returns the result of `run`, which serves the call `info` through `symbol`, with the structure at `arguments`.
    pub unsafe fn observe_driver_call(
        &self,
        cx: &CallContext,
        (info, symbol): (&CallInfo, &str),
        arguments: *const u8,
        run: &dyn Fn() -> Status,
    ) -> Status {
        let profile = &cx.thread.profile;
        if profile.is_in_callback.get() {
            return run();
        }
        let names = self.is_cupti_active.load(Relaxed).then(|| self.get_callback_names(cx).ok()).flatten();
        let callback_id = names.and_then(|names| names.driver_ids.get(symbol.as_bytes()).copied()).unwrap_or(0);
        let name = names.map_or(c"", |names| names.driver[callback_id as usize]);
        let function =
            info.arguments.iter().find(|argument| argument.role == Role::Function && symbol.starts_with("cuLaunch"));
        let (status, mut correlation_data) = (std::cell::Cell::new(Status::SUCCESS), 0);
        let call = ApiCall {
            domain: domain::DRIVER_API,
            callback_id,
            name: name.as_ptr(),
            parameters: arguments,
            result: status.as_ptr().cast(),
            correlation_data: &raw mut correlation_data,
            function: function
                .map_or(Function(0), |argument| arguments.add(argument.offset.into()).cast::<Function>().read()),
        };
        let start = self.enter_call(cx, &call);
        status.set(run());
        if info.class != Class::local && cx.workers.process.timeline.is_enabled() {
            cx.workers.process.timeline.record_span(profile, info.id, false, start);
        }
        if callback_id != 0 && info.class != Class::local {
            // The application's next call reports a lost connection.
            let _ = resource_callbacks::replay_graph_events(cx, info);
        }
        self.exit_call(cx, &call);
        status.get()
    }

    fn get_callback_names(&self, cx: &CallContext) -> CuptiResult<&CallbackNames> {
        let fetch_names = || {
            let cx = self.collector.get_remotes(cx)?[0].0;
            let driver = remote_cupti::list_callback_names(&cx, domain::DRIVER_API)?;
            let driver_ids = driver.iter().map(|name| name.to_bytes()).zip(0..).collect();
            Ok(CallbackNames {
                driver,
                runtime: remote_cupti::list_callback_names(&cx, domain::RUNTIME_API)?,
                driver_ids,
            })
        };
        self.callback_names.get_or_init(fetch_names).as_ref().map_err(|&error| error)
    }

    pub fn get_callback_name(&self, cx: &CallContext, api_domain: u32, callback_id: u32) -> CuptiResult<&'static CStr> {
        let names = match api_domain {
            domain::DRIVER_API => &self.get_callback_names(cx)?.driver,
            domain::RUNTIME_API => &self.get_callback_names(cx)?.runtime,
            _ => return Err(CuptiError::INVALID_PARAMETER),
        };
        names.get(callback_id as usize).copied().filter(|name| !name.is_empty()).ok_or(CuptiError::INVALID_PARAMETER)
    }

    /// Returns the start time. A call within another one, such as the runtime's call of the driver, shares its ID.
    pub unsafe fn enter_call(&self, cx: &CallContext, call: &ApiCall) -> u64 {
        let profile = &cx.thread.profile;
        if profile.call_starts.borrow().is_empty() {
            profile.correlation_id.set(self.last_correlation_id.fetch_add(1, Relaxed) % u32::MAX + 1);
        }
        if self.is_recorded(cx, call) {
            self.collector.buffers.add_external_correlations(profile);
        }
        self.run_callback(cx, call, 0);
        let start = read_monotonic_clock();
        profile.call_starts.borrow_mut().push(start);
        start
    }

    pub unsafe fn exit_call(&self, cx: &CallContext, call: &ApiCall) {
        let (profile, buffers) = (&cx.thread.profile, &self.collector.buffers);
        let start = profile.call_starts.borrow_mut().pop();
        if let Some(start) = start.filter(|_| self.is_recorded(cx, call)) {
            let [pthread_id, _] = zerocopy::transmute!(libc::pthread_self());
            buffers.add_record(&ApiRecord {
                kind: call.get_record_kind(),
                callback_id: call.callback_id,
                start,
                end: read_monotonic_clock(),
                process_id: std::process::id(),
                thread_id: if buffers.uses_system_thread_ids.load(Relaxed) {
                    profile.get_system_id()
                } else {
                    pthread_id
                },
                correlation_id: profile.correlation_id.get(),
                result: call.result.as_ref().copied().unwrap_or(0),
            });
        }
        self.run_callback(cx, call, 1);
        if profile.call_starts.borrow().is_empty() {
            profile.correlation_id.set(0);
        }
    }

    /// Only an outermost call gets a record.
    fn is_recorded(&self, cx: &CallContext, call: &ApiCall) -> bool {
        call.callback_id != 0
            && cx.thread.profile.call_starts.borrow().is_empty()
            && self.collector.buffers.is_function_recorded(call.get_record_kind(), call.callback_id)
    }

    unsafe fn run_callback(&self, cx: &CallContext, call: &ApiCall, site: u32) {
        let (subscriber, context) = (&cx.workers.process.subscriber, cx.thread.current_context());
        if call.callback_id == 0 || !subscriber.is_enabled(call.domain, call.callback_id) {
            return;
        }
        let data = ApiCallbackData {
            site,
            function_name: call.name,
            parameters: call.parameters,
            result: call.result,
            kernel_name: self.get_kernel_name(cx, call.function).unwrap_or(0),
            context: context.map_or(0, |context| context.handle),
            context_id: context.and_then(|context| self.get_context_id(cx, context).ok()).unwrap_or(0),
            correlation_data: call.correlation_data,
            correlation_id: cx.thread.profile.correlation_id.get(),
        };
        subscriber.run_callback(&cx.thread.profile, call.domain, call.callback_id, &data);
    }

    /// Returns the address of the name of a `CUfunction` or a `CUkernel`.
    unsafe fn get_kernel_name(&self, cx: &CallContext, function: Function) -> Option<usize> {
        let cx = cx.find_foreign_owner(function.0).map_or(*cx, |owner| cx.with_worker(owner));
        let remotes = (function.0 != 0).then(|| self.collector.load_remotes(&cx).ok())??;
        let address = dispatch::query_cached(&cx, |name| cuKernelGetName { name, kernel: function })
            .or_else(|_| dispatch::query_cached(&cx, |name| cuFuncGetName { name, function }));
        remotes[cx.worker.index].copy_string(&cx, address.ok()?).ok()
    }

    pub fn get_context_id(&self, cx: &CallContext, context: &'static ContextState) -> CuptiResult<u32> {
        let (cx, generation) = (cx.with_context(context), context.generation());
        if let Some(&(_, id)) = self.context_ids.lock().iter().find(|(other, _)| *other == generation) {
            return Ok(id);
        }
        self.collector.load_remotes(&cx)?;
        let [id, _] = zerocopy::transmute!(remote_cupti::query_integer(&cx, c"cuptiGetContextId", [context.handle])?);
        let id = remote_cupti::convert_context_id(&cx, id);
        self.context_ids.lock().push((generation, id));
        Ok(id)
    }
}
