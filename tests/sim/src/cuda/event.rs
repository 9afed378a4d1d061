//! Events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::abi::{Handle, Out};
use crate::error::*;
use crate::queue::{Fence, Queue, Work, synchronize_fences};
use crate::shared_memory::SharedEvent;
use crate::state::*;

pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const EVENT_INTERPROCESS: u32 = 4;

/// The work that an event's most recent record captured.
enum RecordedWork {
    None,
    Local(Fence),
    /// The sequence number of a record by any process.
    Shared(Arc<SharedEvent>, u64),
}

impl RecordedWork {
    fn from_event(event: &Event) -> Self {
        match (&event.shared, &event.record) {
            (Some(shared), _) => Self::Shared(shared.clone(), shared.last_record()),
            (None, EventRecord::Queued(fence, _)) => Self::Local(fence.clone()),
            (None, EventRecord::None | EventRecord::Captured(_)) => Self::None,
        }
    }

    fn is_complete(&self) -> bool {
        match self {
            Self::None => true,
            Self::Local(fence) => fence.is_signaled(),
            Self::Shared(shared, sequence) => shared.is_complete(*sequence),
        }
    }

    fn synchronize(self) -> Status {
        match self {
            Self::None => {}
            Self::Local(fence) => synchronize_fences(&[fence])?,
            Self::Shared(shared, sequence) => shared.wait_for_record(sequence),
        }
        Ok(())
    }
}

impl Driver {
    pub fn get_event(&mut self, event: Handle) -> Result<&mut Event> {
        let event = self.events.get_mut(&event).ok_or(INVALID_HANDLE)?;
        self.contexts[&event.context].sticky_error.check()?;
        Ok(event)
    }

    pub fn create_event(&mut self, flags: u32, shared: Option<SharedEvent>) -> Result<Handle> {
        let (context, handle) = (self.get_current_context()?, self.create_handle());
        self.events.insert(handle, Event { context, flags, record: EventRecord::None, shared: shared.map(Arc::new) });
        Ok(handle)
    }

    /// Queues a record of `event` on `stream`, which is not capturing.
    pub fn enqueue_event_record(&mut self, event: Handle, stream: Handle) -> Result<Fence> {
        let (shared, time) = (self.get_event(event)?.shared.clone(), Arc::new(OnceLock::new()));
        let recorded_time = time.clone();
        let work = Work::new_unconditional(move |_| _ = recorded_time.set(Instant::now()));
        let mut fence = self.enqueue_work(stream, None, work)?;
        if let Some(shared) = shared {
            let sequence = shared.begin_record();
            fence =
                self.enqueue_work(stream, None, Work::new_unconditional(move |_| shared.complete_record(sequence)))?;
        }
        self.get_event(event)?.record = EventRecord::Queued(fence.clone(), time);
        Ok(fence)
    }

    /// Makes `stream`, which is not capturing, wait for the most recent record of `event`.
    pub fn enqueue_event_wait(&mut self, event: Handle, stream: Handle) -> Result<Option<Fence>> {
        let (dependency, work) = match RecordedWork::from_event(self.get_event(event)?) {
            RecordedWork::None => return Ok(None),
            RecordedWork::Local(fence) => (Some(fence), Work::keep_alive(())),
            RecordedWork::Shared(shared, sequence) => {
                (None, Work::new_unconditional(move |_| shared.wait_for_record(sequence)))
            }
        };
        self.enqueue_work(stream, dependency, work).map(Some)
    }
}

/// Returns the work that a host-side query or wait refers to.
fn get_recorded_work(event: Handle) -> Result<RecordedWork> {
    let mut driver = lock_driver()?;
    match driver.get_event(event)?.record {
        EventRecord::None => {}
        EventRecord::Queued(..) => driver.check_capture_unsafe_call()?,
        EventRecord::Captured(CapturePosition { graph, .. }) => {
            return Err(driver.invalidate_capture(graph, CAPTURED_EVENT));
        }
    }
    Ok(RecordedWork::from_event(driver.get_event(event)?))
}

fn record_event(event: Handle, stream: Handle) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.get_event(event)?.context;
    require(driver.get_stream(stream)?.context == context, INVALID_HANDLE)?;
    if let Some(position) = driver.get_stream(stream)?.capture_position.clone() {
        driver.get_event(event)?.record = EventRecord::Captured(position);
        return Ok(());
    }
    let fence = driver.enqueue_event_record(event, stream)?;
    drop(driver);
    fence.wait_for_capacity();
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Status {
    let is_interprocess = flags & EVENT_INTERPROCESS != 0;
    require(flags < 8 && (!is_interprocess || flags & EVENT_DISABLE_TIMING != 0), INVALID_VALUE)?;
    let mut driver = lock_driver()?;
    driver.get_current_context()?;
    require(!event.is_null(), INVALID_VALUE)?;
    event.set(driver.create_event(flags, is_interprocess.then(SharedEvent::create).transpose()?)?)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxRecordEvent(context: Handle, event: Handle) -> Status {
    let mut driver = lock_driver()?;
    let context = driver.resolve_context(context)?;
    require(driver.get_event(event)?.context == context, INVALID_HANDLE)?;
    driver.reject_context_captures(context)?;
    let (queue, time) = (Queue::start(driver.get_context(context)?.sticky_error.clone())?, Arc::new(OnceLock::new()));
    let recorded_time = time.clone();
    let work = Work::new_unconditional(move |_| _ = recorded_time.set(Instant::now()));
    let fence = queue.push(driver.create_context_fences(context), work);
    queue.close();
    driver.get_event(event)?.record = EventRecord::Queued(fence, time);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    lock_driver()?.events.remove(&event).map(drop).ok_or(INVALID_HANDLE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    record_event(event, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status {
    require(flags == 0, NOT_SUPPORTED)?;
    record_event(event, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: Handle) -> Status {
    let work = get_recorded_work(event)?;
    require(work.is_complete(), NOT_READY)?;
    work.synchronize()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    get_recorded_work(event)?.synchronize()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    let mut driver = lock_driver()?;
    let mut get_time = |event| match driver.get_event(event)? {
        Event { flags, record: EventRecord::Queued(_, time), .. } if *flags & EVENT_DISABLE_TIMING == 0 => {
            Ok(time.get().copied())
        }
        _ => Err(INVALID_HANDLE),
    };
    let (start, end) = get_time(start)?.zip(get_time(end)?).ok_or(NOT_READY)?;
    // Subtracting instants saturates, so one of the two terms is zero.
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    require(flags == 0, NOT_SUPPORTED)?;
    let mut driver = lock_driver()?;
    let stream = driver.resolve_stream(stream)?;
    match (driver.get_event(event)?.record.clone(), driver.get_captured_graph(stream)) {
        (EventRecord::Captured(position), _) => driver.join_capture(stream, position),
        (EventRecord::Queued(..), Some(graph)) => Err(driver.invalidate_capture(graph, STREAM_CAPTURE_ISOLATION)),
        _ => {
            let fence = driver.enqueue_event_wait(event, stream)?;
            drop(driver);
            fence.into_iter().for_each(Fence::wait_for_capacity);
            Ok(())
        }
    }
}
