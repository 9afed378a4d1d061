//! Decides whether a request may run while an earlier one is still blocked in the driver.
//!
//! The requests of one client thread run in order. A posted request has already returned to its caller, so a later
//! request from another thread may depend on it, and waits if their resources conflict. A blocking request has not
//! returned, so no other thread can depend on it.
//!
//! The cost of each operation depends on the number of client threads, and not on the number of queued requests,
//! streams or events.

use std::{collections::VecDeque, io::Read};

use outboard_calls::{
    Stream,
    wire::{RequestHeader, flag},
};
use outboard_link::MessageBuffer;
use rustc_hash::FxHashMap;

/// From this size on, `malloc` always uses a separate mapping, which `free` unmaps. See mallopt(3).
const MMAP_THRESHOLD_BYTES: usize = 32 << 20;
/// A larger queue moves to a separate mapping. The heap of every thread that has ever queued requests would otherwise
/// stay as large as its longest queue.
const MAX_HEAP_QUEUE_BYTES: usize = 16 << 10;

fn reserve_capacity<T>(queue: &mut VecDeque<T>, additional: usize) {
    if (queue.len() + additional) * size_of::<T>() > MAX_HEAP_QUEUE_BYTES {
        queue.reserve(MMAP_THRESHOLD_BYTES.div_ceil(size_of::<T>()).saturating_sub(queue.len()));
    }
}

/// The streams and events that a request uses.
#[derive(Clone, Copy)]
enum ResourceSet {
    Empty,
    /// 0 means no stream or no event. A blocking stream synchronizes implicitly with the legacy stream.
    Handles {
        stream: usize,
        is_blocking_stream: bool,
        event: usize,
    },
    All,
}

impl ResourceSet {
    fn from_header(header: &RequestHeader) -> Self {
        match *header {
            _ if header.has_flag(flag::UNORDERED) => Self::Empty,
            RequestHeader { stream: 0, event: 0, .. } => Self::All,
            RequestHeader { stream, event, .. } => {
                Self::Handles { stream, is_blocking_stream: stream != 0 && !header.has_flag(flag::NON_BLOCKING), event }
            }
        }
    }

    fn conflicts_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Empty, _) | (_, Self::Empty) => false,
            (
                Self::Handles { stream, is_blocking_stream, event },
                Self::Handles { stream: other_stream, is_blocking_stream: is_other_blocking, event: other_event },
            ) => {
                (stream != 0 && stream == other_stream)
                    || (event != 0 && event == other_event)
                    || (is_blocking_stream && is_other_blocking && [stream, other_stream].contains(&Stream::LEGACY.0))
            }
            _ => true,
        }
    }
}

/// The sequence number of the last queued request that holds each resource, for one client thread. 0 means none.
///
/// This evaluates [`ResourceSet::conflicts_with`] against a whole queue in constant time. The scalar fields may refer
/// to finished requests, on which a dependency is already satisfied.
#[derive(Default)]
struct ResourceIndex {
    any_resource: u64,
    all_resources: u64,
    any_blocking_stream: u64,
    legacy_stream: u64,
    streams: FxHashMap<usize, u64>,
    events: FxHashMap<usize, u64>,
}

impl ResourceIndex {
    fn insert(&mut self, resources: ResourceSet, sequence: u64) {
        match resources {
            ResourceSet::Empty => return,
            ResourceSet::All => self.all_resources = sequence,
            ResourceSet::Handles { stream, is_blocking_stream, event } => {
                if stream != 0 {
                    self.streams.insert(stream, sequence);
                }
                if event != 0 {
                    self.events.insert(event, sequence);
                }
                if is_blocking_stream {
                    self.any_blocking_stream = sequence;
                    if stream == Stream::LEGACY.0 {
                        self.legacy_stream = sequence;
                    }
                }
            }
        }
        self.any_resource = sequence;
    }

    /// Removes the handles for which the request `sequence` is the last holder.
    fn remove(&mut self, resources: ResourceSet, sequence: u64) {
        if let ResourceSet::Handles { stream, event, .. } = resources {
            for (holders, handle) in [(&mut self.streams, stream), (&mut self.events, event)] {
                if holders.get(&handle) == Some(&sequence) {
                    holders.remove(&handle);
                }
            }
        }
    }

    fn find_last_conflict(&self, resources: ResourceSet) -> u64 {
        match resources {
            ResourceSet::Empty => 0,
            ResourceSet::All => self.any_resource,
            ResourceSet::Handles { stream, is_blocking_stream, event } => {
                let implicit_sync = match is_blocking_stream {
                    false => 0,
                    true if stream == Stream::LEGACY.0 => self.any_blocking_stream,
                    true => self.legacy_stream,
                };
                let same_handle = self.streams.get(&stream).max(self.events.get(&event)).copied().unwrap_or(0);
                same_handle.max(implicit_sync).max(self.all_resources)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    thread: u32,
    /// The order of arrival over all threads, starting at 1.
    sequence: u64,
}

#[derive(Clone, Copy)]
struct Request {
    id: RequestId,
    /// The resources on which this request delays later requests from other threads.
    held_resources: ResourceSet,
}

struct QueuedRequest {
    request: Request,
    /// Requests of other threads that must finish first.
    dependencies: Vec<RequestId>,
    message_len: usize,
}

/// The queued requests of one client thread. It is removed when it becomes empty.
#[derive(Default)]
struct ThreadQueue {
    thread: u32,
    requests: VecDeque<QueuedRequest>,
    /// The concatenated messages of `requests`.
    messages: VecDeque<u8>,
    index: ResourceIndex,
}

#[derive(Default)]
pub struct RequestQueue {
    last_sequence: u64,
    /// At most one for each client thread.
    running: Vec<Request>,
    thread_queues: Vec<ThreadQueue>,
}

impl RequestQueue {
    /// Starts the request and returns its id if it can run now. Otherwise queues a copy of `message`.
    pub fn start_or_enqueue(&mut self, header: &RequestHeader, message: &[u8]) -> Option<RequestId> {
        let (request, dependencies) = self.register_request(header);
        if dependencies.is_empty() && self.is_finished(request.id) {
            self.running.push(request);
            return Some(request.id);
        }
        self.push_request(request, dependencies, message);
        None
    }

    /// Queues a copy of `message`, even if the request could run now.
    pub fn enqueue(&mut self, header: &RequestHeader, message: &[u8]) {
        let (request, dependencies) = self.register_request(header);
        self.push_request(request, dependencies, message);
    }

    /// Returns the number of requests so far, unless one is running.
    pub fn get_count_if_none_running(&self) -> Option<u64> {
        self.running.is_empty().then_some(self.last_sequence)
    }

    pub fn has_runnable(&self) -> bool {
        self.find_runnable_queue().is_some()
    }

    /// Starts a queued request that can run now, and moves its bytes into `message`.
    pub fn start_next(&mut self, message: &mut MessageBuffer) -> Option<RequestId> {
        let queue_index = self.find_runnable_queue()?;
        let queue = &mut self.thread_queues[queue_index];
        let QueuedRequest { request, message_len, .. } = queue.requests.pop_front()?;
        message.resize(message_len, 0);
        queue.messages.read_exact(message).ok()?;
        queue.index.remove(request.held_resources, request.id.sequence);
        if queue.requests.is_empty() {
            self.thread_queues.remove(queue_index);
        }
        self.running.push(request);
        Some(request.id)
    }

    pub fn finish(&mut self, id: RequestId) {
        self.running.retain(|request| request.id != id);
    }

    /// Assigns the next sequence number, and finds the unfinished requests of other threads that conflict.
    #[inline]
    fn register_request(&mut self, header: &RequestHeader) -> (Request, Vec<RequestId>) {
        self.last_sequence += 1;
        let id = RequestId { thread: header.thread, sequence: self.last_sequence };
        let resources = ResourceSet::from_header(header);
        let mut dependencies = Vec::new();
        for other in self.running.iter().filter(|other| other.id.thread != id.thread) {
            if other.held_resources.conflicts_with(resources) {
                dependencies.push(other.id);
            }
        }
        for queue in self.thread_queues.iter().filter(|queue| queue.thread != id.thread) {
            let conflict = RequestId { thread: queue.thread, sequence: queue.index.find_last_conflict(resources) };
            if !self.is_finished(conflict) {
                dependencies.push(conflict);
            }
        }
        let held_resources = if header.has_flag(flag::REPLY) { ResourceSet::Empty } else { resources };
        (Request { id, held_resources }, dependencies)
    }

    fn push_request(&mut self, request: Request, dependencies: Vec<RequestId>, message: &[u8]) {
        let thread = request.id.thread;
        let queue_index = self.thread_queues.iter().position(|queue| queue.thread == thread).unwrap_or_else(|| {
            self.thread_queues.push(ThreadQueue { thread, ..ThreadQueue::default() });
            self.thread_queues.len() - 1
        });
        let queue = &mut self.thread_queues[queue_index];
        queue.index.insert(request.held_resources, request.id.sequence);
        reserve_capacity(&mut queue.requests, 1);
        reserve_capacity(&mut queue.messages, message.len());
        queue.requests.push_back(QueuedRequest { request, dependencies, message_len: message.len() });
        queue.messages.extend(message);
    }

    /// Whether `id.thread` has no running or queued request up to `id.sequence`.
    fn is_finished(&self, id: RequestId) -> bool {
        let oldest_queued = self.thread_queues.iter().filter_map(|queue| Some(&queue.requests.front()?.request));
        let mut unfinished = self.running.iter().chain(oldest_queued);
        !unfinished.any(|request| request.id.thread == id.thread && request.id.sequence <= id.sequence)
    }

    fn find_runnable_queue(&self) -> Option<usize> {
        self.thread_queues.iter().position(|queue| {
            !self.running.iter().any(|request| request.id.thread == queue.thread)
                && queue.requests[0].dependencies.iter().all(|&id| self.is_finished(id))
        })
    }

    /// Returns the number of streams and events in the indices of all threads.
    #[cfg(test)]
    pub fn count_indexed_handles(&self) -> usize {
        self.thread_queues.iter().map(|queue| queue.index.streams.len() + queue.index.events.len()).sum()
    }
}
