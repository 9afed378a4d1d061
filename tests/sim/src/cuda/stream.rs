//! Streams, and their implicit synchronization with the legacy default stream.

use std::ops::RangeInclusive;

use crate::abi::{Handle, Out};
use crate::error::*;
use crate::queue::{Fence, Queue, Work, synchronize_fences};
use crate::state::*;

pub const LEGACY_STREAM: Handle = 1;
const PER_THREAD_STREAM: Handle = 2;
pub const PRIORITIES: RangeInclusive<i32> = -5..=0;

impl Driver {
    fn create_stream(&mut self, context: Handle, flags: u32, priority: i32, is_legacy: bool) -> Result<Handle> {
        let queue = Queue::start(self.get_context(context)?.sticky_error.clone())?;
        let handle = self.create_handle();
        self.streams.insert(handle, Stream { context, is_legacy, capture_position: None, flags, priority, queue });
        Ok(handle)
    }

    /// Returns the key in `streams` for the caller's `stream`, which may be a default stream. Fails if the stream's
    /// context has a sticky error.
    pub fn resolve_stream(&mut self, stream: Handle) -> Result<Handle> {
        if stream > PER_THREAD_STREAM {
            let context = self.streams.get(&stream).ok_or(INVALID_HANDLE)?.context;
            return self.get_context(context)?.sticky_error.check().and(Ok(stream));
        }
        let context = self.get_current_context()?;
        let owner = (stream == PER_THREAD_STREAM).then(|| std::thread::current().id());
        if let Some(&handle) = self.get_context(context)?.default_streams.get(&owner) {
            return Ok(handle);
        }
        let handle = self.create_stream(context, 0, 0, owner.is_none())?;
        self.get_context(context)?.default_streams.insert(owner, handle);
        Ok(handle)
    }

    pub fn get_stream(&mut self, stream: Handle) -> Result<&mut Stream> {
        let handle = self.resolve_stream(stream)?;
        self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    /// Returns fences for all pending work of `context`.
    pub fn create_context_fences(&self, context: Handle) -> Vec<Fence> {
        self.create_stream_fences(context).map(|(fence, _)| fence).collect()
    }

    /// Returns a fence for each live or draining stream of `context`, and whether the stream is blocking.
    fn create_stream_fences(&self, context: Handle) -> impl Iterator<Item = (Fence, bool)> {
        let live = self.streams.values().filter(move |stream| stream.context == context);
        let draining = self.contexts.get(&context).into_iter().flat_map(|context| &context.draining_streams);
        live.map(|stream| (stream.queue.create_fence(), stream.is_blocking())).chain(draining.cloned())
    }

    /// Returns the work on other streams that new work on the resolved stream `handle` waits for.
    fn get_implicit_dependencies(&mut self, handle: Handle) -> Result<Vec<Fence>> {
        let stream = &self.streams[&handle];
        let context = stream.context;
        if stream.is_legacy {
            self.reject_blocking_captures(context)?;
            let fences = self.create_stream_fences(context);
            return Ok(fences.filter_map(|(fence, is_blocking)| is_blocking.then_some(fence)).collect());
        }
        let legacy = self.contexts[&context].default_streams.get(&None).filter(|_| stream.is_blocking());
        Ok(legacy.map(|legacy| self.streams[legacy].queue.create_fence()).into_iter().collect())
    }

    /// Queues `work` to run after `dependency`. Fails if the stream is capturing.
    pub fn enqueue_work(&mut self, stream: Handle, dependency: Option<Fence>, work: Work) -> Result<Fence> {
        let handle = self.resolve_stream(stream)?;
        self.reject_stream_capture(handle)?;
        let mut dependencies = self.get_implicit_dependencies(handle)?;
        dependencies.extend(dependency);
        Ok(self.streams[&handle].queue.push(dependencies, work))
    }

    /// Adds `operation` to the graph that the resolved `stream` is capturing.
    pub fn capture_operation(&mut self, stream: Handle, operation: Operation) -> Status {
        let CapturePosition { graph, dependencies } =
            self.streams[&stream].capture_position.clone().ok_or(ILLEGAL_STATE)?;
        if !self.captures[&graph].is_valid {
            self.destroy_operation(&operation);
            return Err(STREAM_CAPTURE_INVALIDATED);
        }
        let node = self.insert_node(graph, dependencies, operation);
        self.get_stream(stream)?.capture_position = Some(CapturePosition { graph, dependencies: vec![node] });
        Ok(())
    }

    /// Returns the fences that synchronizing `stream` waits for.
    fn get_pending_work(&mut self, stream: Handle) -> Result<Vec<Fence>> {
        let handle = self.resolve_stream(stream)?;
        self.reject_stream_capture(handle)?;
        self.check_capture_unsafe_call()?;
        if self.streams[&handle].is_legacy {
            return self.get_implicit_dependencies(handle);
        }
        Ok(vec![self.streams[&handle].queue.create_fence()])
    }
}

/// Whether a call returns before or after its operation has run.
#[derive(Clone, Copy, PartialEq)]
pub enum Completion {
    Asynchronous,
    Synchronous,
}

/// Queues `operation` on `stream`, or adds it to the graph that the stream is capturing.
pub fn submit_operation(
    mut driver: DriverGuard,
    stream: Handle,
    operation: Operation,
    completion: Completion,
) -> Status {
    let handle = driver.resolve_stream(stream)?;
    if driver.get_captured_graph(handle).is_some() {
        return driver.capture_operation(handle, operation);
    }
    let fence = driver.enqueue_work(handle, None, operation.into_work().ok_or(INVALID_VALUE)?)?;
    drop(driver);
    if completion == Completion::Synchronous {
        return synchronize_fences(&[fence]);
    }
    fence.wait_for_capacity();
    Ok(())
}

fn create_user_stream(stream: Out<Handle>, flags: u32, priority: i32) -> Status {
    require(flags <= NON_BLOCKING && !stream.is_null(), INVALID_VALUE)?;
    let mut driver = lock_driver()?;
    let context = driver.get_current_context()?;
    stream.set(driver.create_stream(context, flags, priority.clamp(*PRIORITIES.start(), *PRIORITIES.end()), false)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    create_user_stream(stream, flags, 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, priority: i32) -> Status {
    create_user_stream(stream, flags, priority)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    let mut driver = lock_driver()?;
    require(stream > PER_THREAD_STREAM, INVALID_HANDLE)?;
    require(driver.get_stream(stream)?.capture_position.is_none(), STREAM_CAPTURE_UNSUPPORTED)?;
    let stream = driver.streams.remove(&stream).ok_or(INVALID_HANDLE)?;
    let draining = &mut driver.get_context(stream.context)?.draining_streams;
    draining.push((stream.queue.create_fence(), stream.is_blocking()));
    draining.retain(|(fence, _)| !fence.is_signaled());
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    let fences = lock_driver()?.get_pending_work(stream)?;
    synchronize_fences(&fences)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    let fences = lock_driver()?.get_pending_work(stream)?;
    require(fences.iter().all(Fence::is_signaled), NOT_READY)?;
    synchronize_fences(&fences)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetFlags(stream: Handle, flags: Out<u32>) -> Status {
    flags.set(lock_driver()?.get_stream(stream)?.flags)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetPriority(stream: Handle, priority: Out<i32>) -> Status {
    priority.set(lock_driver()?.get_stream(stream)?.priority)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetId(stream: Handle, id: Out<usize>) -> Status {
    id.set(lock_driver()?.resolve_stream(stream)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetDevice(stream: Handle, device: Out<i32>) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_stream(stream)?.context;
    device.set(driver.get_context(context)?.device)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) -> Status {
    context.set(lock_driver()?.get_stream(stream)?.context)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCtx_v2(stream: Handle, context: Out<Handle>, green: Out<Handle>) -> Status {
    green.set_if_non_null(0);
    context.set(lock_driver()?.get_stream(stream)?.context)
}
