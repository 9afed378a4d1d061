//! Runs the client's CUPTI, and attributes its records and callbacks to the client's calls.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::CStr,
    num::NonZeroUsize,
    sync::OnceLock,
    thread::ThreadId,
};

use lru::LruCache;
use outboard_calls::{
    Status,
    activity::{self, GraphEvent, domain, kind},
    types::{Context, Handle},
    wire::RequestHeader,
};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::driver::{CUPTI_ERROR_NOT_SUPPORTED, Cupti};

/// How many later calls may precede the completion of a call's record.
const MAX_CORRELATIONS: NonZeroUsize = NonZeroUsize::new(1 << 19).unwrap();
const CALLBACK_SITE_ENTER: u32 = 0;
/// The function that returns the ID of each field of `CUpti_GraphData` that is a handle.
const GRAPH_ID_FUNCTIONS: [Option<&CStr>; 7] = {
    let (graph, node) = (Some(c"cuptiGetGraphId"), Some(c"cuptiGetGraphNodeId"));
    [graph, graph, node, node, None, node, Some(c"cuptiGetGraphExecId")]
};

/// `CUpti_CallbackData`.
#[repr(C)]
struct ApiCallbackData {
    site: u32,
    name_and_parameters: [usize; 2],
    result: *const Status,
    other_fields: [usize; 4],
    correlation_id: u32,
}

/// `CUpti_ResourceData`, for a graph.
#[repr(C)]
struct ResourceData {
    context: Context,
    stream: Handle,
    graph_data: *const [Handle; 7],
}

struct Correlations {
    /// The request that each thread of this process is running or ran last.
    requests: FxHashMap<ThreadId, RequestHeader>,
    /// The client's correlation ID for each of CUPTI's.
    client_ids: LruCache<u32, u32, FxBuildHasher>,
    /// By client thread.
    graph_events: BTreeMap<u32, VecDeque<GraphEvent>>,
}

pub struct Profiler {
    cupti: OnceLock<Cupti>,
    correlations: Mutex<Correlations>,
    /// The result of the last [`Self::take_activity`], which the client reads.
    records: Mutex<Vec<u8>>,
}

impl Default for Profiler {
    fn default() -> Self {
        // `with_hasher` would preallocate the full capacity.
        let mut client_ids = LruCache::unbounded_with_hasher(FxBuildHasher);
        client_ids.resize(MAX_CORRELATIONS);
        let correlations = Correlations { requests: FxHashMap::default(), client_ids, graph_events: BTreeMap::new() };
        Self { cupti: OnceLock::new(), correlations: correlations.into(), records: Mutex::default() }
    }
}

impl Profiler {
    /// Loads the library in `image`, writes the handle of a subscription to `subscriber`, and returns a `CUptiResult`.
    ///
    /// # Safety
    /// `subscriber` is writable, and `self` is never moved or dropped.
    pub unsafe fn load(&self, image: &[u8], subscriber: *mut usize) -> u32 {
        let cupti = match Cupti::load(image) {
            Ok(cupti) => self.cupti.get_or_init(|| cupti),
            Err(error) => {
                log::warn!("cannot load the client's CUPTI: {error:#}");
                return CUPTI_ERROR_NOT_SUPPORTED;
            }
        };
        let arguments = [subscriber as usize, on_callback as *const () as usize, std::ptr::from_ref(self) as usize, 0];
        // SAFETY: guaranteed by the caller.
        match unsafe { cupti.call(c"cuptiSubscribe", arguments) } {
            0 => cupti.register_buffer_callbacks(),
            error => error,
        }
    }

    #[inline]
    pub fn get_cupti(&self) -> Option<&Cupti> {
        self.cupti.get()
    }

    /// Attributes the driver calls that this thread makes from now on to the request with `header`.
    #[inline]
    pub fn start_request(&self, header: &RequestHeader) {
        if self.cupti.get().is_some() {
            self.correlations.lock().requests.insert(std::thread::current().id(), *header);
        }
    }

    /// Returns the address and length of the completed records. They stay valid until the next call.
    pub fn take_activity(&self, cupti: &Cupti) -> [usize; 2] {
        let mut records = self.records.lock();
        *records = Vec::new();
        cupti.drain_records(|bytes| {
            let previous_len = records.len();
            let mut record = activity::append_record(&mut records, bytes);
            let offset = activity::find_layout(record.kind()).map(|layout| layout.correlation_id);
            let client_id =
                offset.and_then(|offset| self.correlations.lock().client_ids.peek(&record.get(offset)).copied());
            offset.inspect(|&offset| record.update(offset, |_: u32| client_id.unwrap_or(0)));
            // The worker also records events and synchronizes on its own account.
            if offset.is_none()
                || client_id.is_none() && [kind::CUDA_EVENT, kind::SYNCHRONIZATION].contains(&record.kind())
            {
                records.truncate(previous_len);
            }
        });
        [records.as_ptr() as usize, records.len()]
    }

    /// Removes and returns up to `max_count` of the events that requests of `client_thread` have caused.
    pub fn take_graph_events(&self, client_thread: u32, max_count: usize) -> Vec<GraphEvent> {
        let mut correlations = self.correlations.lock();
        let Some(events) = correlations.graph_events.get_mut(&client_thread) else { return Vec::new() };
        events.drain(..max_count.min(events.len())).collect()
    }

    /// Returns this thread's request, if it belongs to a call that the client is profiling.
    fn get_request(correlations: &Correlations) -> Option<RequestHeader> {
        correlations.requests.get(&std::thread::current().id()).copied().filter(|header| header.correlation_id != 0)
    }

    /// A failed call has no records. Forgetting it keeps a polling loop from displacing the calls that have.
    fn record_driver_call(&self, cupti_id: u32, result: Option<Status>) {
        let correlations = &mut *self.correlations.lock();
        match (result, Self::get_request(correlations)) {
            (None, Some(request)) => _ = correlations.client_ids.put(cupti_id, request.correlation_id),
            (Some(Status::SUCCESS) | None, _) => {}
            (Some(_), _) => _ = correlations.client_ids.pop(&cupti_id),
        }
    }

    fn record_graph_event(&self, callback_id: u32, context: Context, data: [Handle; 7]) {
        let Some(request) = Self::get_request(&self.correlations.lock()) else { return };
        let ids = std::array::from_fn(|index| {
            let mut id = 0u64;
            if let (Some(function), 1..) = (GRAPH_ID_FUNCTIONS[index], data[index]) {
                // SAFETY: the handle is valid during the callback, and `id` is large enough for every kind of ID.
                unsafe { self.cupti.wait().call(function, [data[index], &raw mut id as usize, 0, 0]) };
            }
            id
        });
        let event = GraphEvent { callback_id, context, data, ids };
        self.correlations.lock().graph_events.entry(request.thread).or_default().push_back(event);
    }
}

/// The client enables only the driver's callbacks, and the resource callbacks about graphs.
unsafe extern "C" fn on_callback(profiler: &Profiler, callback_domain: u32, callback_id: u32, data: *const u8) {
    // SAFETY: CUPTI passes the structure of the domain, and a result when a call exits.
    unsafe {
        if callback_domain == domain::DRIVER_API {
            let data = &*data.cast::<ApiCallbackData>();
            profiler.record_driver_call(data.correlation_id, (data.site != CALLBACK_SITE_ENTER).then(|| *data.result));
        } else if callback_domain == domain::RESOURCE {
            let data = &*data.cast::<ResourceData>();
            profiler.record_graph_event(callback_id, data.context, *data.graph_data);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_successful_profiled_calls_are_correlated() {
        let profiler = Profiler::default();
        for (cupti_id, correlation_id, status) in
            [(1, 70, Status::SUCCESS), (2, 0, Status::SUCCESS), (3, 71, Status::NOT_READY)]
        {
            let header = RequestHeader { correlation_id, ..RequestHeader::default() };
            profiler.correlations.lock().requests.insert(std::thread::current().id(), header);
            profiler.record_driver_call(cupti_id, None);
            profiler.record_driver_call(cupti_id, Some(status));
        }
        assert_eq!(Vec::from_iter(profiler.correlations.lock().client_ids.iter()), [(&1, &70)]);
    }
}
