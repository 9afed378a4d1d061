//! The activity records that the application has asked CUPTI for, and their delivery in its buffers.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::SystemTime,
};

use outboard_calls::activity::{self, Record, kind};
use parking_lot::{Mutex, RwLock};
use zerocopy::{Immutable, IntoBytes};

use crate::{
    profiling::clock::ClockSample,
    state::timeline::{ThreadProfile, read_monotonic_clock},
};

pub type ClockFunction = extern "C" fn() -> u64;
pub type RequestFunction = unsafe extern "C" fn(buffer: &mut *mut u8, len: &mut usize, max_records: &mut usize);
pub type CompleteFunction =
    unsafe extern "C" fn(context: usize, stream: u32, buffer: *mut u8, len: usize, valid_bytes: usize);

/// How many later external correlations may precede the GPU's record for a call.
const MAX_RECENT_CORRELATIONS: usize = 1 << 19;
/// The maximum size of one call's external correlations and the record that follows them.
const CORRELATED_RECORD_BYTES: usize = 1024;

/// One of the application's buffers.
struct Buffer {
    address: usize,
    len: usize,
    /// 0 means no limit.
    max_records: usize,
}

#[derive(Default)]
struct Delivery {
    callbacks: Option<(RequestFunction, CompleteFunction)>,
    /// Held while anything is recorded. PyTorch flushes only if CUPTI holds one of its buffers.
    buffer: Option<Buffer>,
}

impl Delivery {
    fn request_buffer(&mut self) {
        if let (None, Some((request, _))) = (&self.buffer, self.callbacks) {
            let (mut address, mut len, mut max_records) = (std::ptr::null_mut(), 0, 0);
            // SAFETY: the application has registered the function.
            unsafe { request(&mut address, &mut len, &mut max_records) };
            self.buffer = (!address.is_null()).then_some(Buffer { address: address as usize, len, max_records });
        }
    }
}

/// `CUpti_ActivityAPI`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ApiRecord {
    pub kind: u32,
    pub callback_id: u32,
    pub start: u64,
    pub end: u64,
    pub process_id: u32,
    pub thread_id: u32,
    pub correlation_id: u32,
    pub result: u32,
}

/// `CUpti_ActivityExternalCorrelation`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct ExternalCorrelationRecord {
    kind: u32,
    external_kind: u32,
    external_id: u64,
    correlation_id: u32,
    reserved: u32,
}

/// CUPTI's default clock.
extern "C" fn read_system_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos().try_into().unwrap_or(u64::MAX))
}

fn sample_clock(clock: ClockFunction) -> ClockSample {
    let Ok(sample) = ClockSample::measure::<Infallible>(|| Ok(read_monotonic_clock()), || clock());
    sample
}

pub struct ActivityBuffers {
    /// One bit for each kind.
    enabled_kinds: AtomicU64,
    /// Also the kinds that were disabled since the last explicit flush, whose records may still arrive.
    accepted_kinds: AtomicU64,
    /// Whether to record one function, by kind and callback ID, where that differs from the rest of its kind.
    function_overrides: RwLock<BTreeMap<(u32, u32), bool>>,
    pub uses_system_thread_ids: AtomicBool,
    pub dropped_count: AtomicUsize,
    /// The application's clock, and its first sample.
    clock: Mutex<(ClockFunction, ClockSample)>,
    /// Locked during a delivery, which keeps records in order.
    delivery: Mutex<Delivery>,
    /// The size of each kind of record that has been delivered.
    record_sizes: [AtomicUsize; u64::BITS as usize],
    /// Encoded records with monotonic timestamps.
    pending: Mutex<Vec<u8>>,
    /// In the order of their correlation IDs.
    recent_correlations: Mutex<VecDeque<ExternalCorrelationRecord>>,
}

impl Default for ActivityBuffers {
    fn default() -> Self {
        Self {
            enabled_kinds: 0.into(),
            accepted_kinds: 0.into(),
            function_overrides: RwLock::default(),
            uses_system_thread_ids: false.into(),
            dropped_count: 0.into(),
            clock: Mutex::new((read_system_clock, sample_clock(read_system_clock))),
            delivery: Mutex::default(),
            record_sizes: [const { AtomicUsize::new(0) }; _],
            pending: Mutex::default(),
            recent_correlations: Mutex::default(),
        }
    }
}

impl ActivityBuffers {
    /// `record_kind` is below 64.
    pub fn set_kind(&self, record_kind: u32, is_enabled: bool) {
        let bit = u64::from(is_enabled) << record_kind;
        self.enabled_kinds.update(Relaxed, Relaxed, |kinds| kinds & !(1 << record_kind) | bit);
        self.accepted_kinds.fetch_or(bit, Relaxed);
        self.function_overrides.write().retain(|&(other_kind, _), _| other_kind != record_kind);
        self.hold_buffer(&mut self.delivery.lock());
    }

    pub fn set_function(&self, record_kind: u32, callback_id: u32, is_enabled: bool) {
        self.function_overrides.write().insert((record_kind, callback_id), is_enabled);
        self.hold_buffer(&mut self.delivery.lock());
    }

    pub fn set_callbacks(&self, request: RequestFunction, complete: CompleteFunction) {
        let delivery = &mut *self.delivery.lock();
        delivery.callbacks = Some((request, complete));
        self.hold_buffer(delivery);
    }

    pub fn has_callbacks(&self) -> bool {
        self.delivery.lock().callbacks.is_some()
    }

    fn hold_buffer(&self, delivery: &mut Delivery) {
        if self.is_anything_enabled() {
            delivery.request_buffer();
        }
    }

    pub fn enabled_kinds(&self) -> u64 {
        self.enabled_kinds.load(Relaxed)
    }

    pub fn is_anything_enabled(&self) -> bool {
        self.enabled_kinds() != 0 || self.function_overrides.read().values().any(|&is_enabled| is_enabled)
    }

    pub fn is_function_recorded(&self, record_kind: u32, callback_id: u32) -> bool {
        let function_override = self.function_overrides.read().get(&(record_kind, callback_id)).copied();
        function_override.unwrap_or(self.enabled_kinds() >> record_kind & 1 == 1)
    }

    pub fn set_clock(&self, clock: ClockFunction) {
        *self.clock.lock() = (clock, sample_clock(clock));
    }

    pub fn read_clock(&self) -> u64 {
        (self.clock.lock().0)()
    }

    /// Adds a record for the top of each of the thread's stacks of external IDs. They must precede the call's records.
    pub fn add_external_correlations(&self, thread: &ThreadProfile) {
        let (mut seen_kinds, correlation_id) = (0u64, thread.correlation_id.get());
        let is_enabled = self.enabled_kinds() >> kind::EXTERNAL_CORRELATION & 1 == 1;
        for &(external_kind, external_id) in thread.external_ids.borrow().iter().rev().filter(|_| is_enabled) {
            if seen_kinds >> external_kind & 1 == 0 {
                let kind = kind::EXTERNAL_CORRELATION;
                let record =
                    ExternalCorrelationRecord { kind, external_kind, external_id, correlation_id, reserved: 0 };
                self.add_record(&record);
                let recent = &mut *self.recent_correlations.lock();
                if recent.len() == MAX_RECENT_CORRELATIONS {
                    recent.pop_front();
                }
                recent.insert(recent.partition_point(|other| other.correlation_id <= correlation_id), record);
            }
            seen_kinds |= 1 << external_kind;
        }
    }

    pub fn add_record(&self, record: &(impl IntoBytes + Immutable)) {
        activity::append_record(&mut self.pending.lock(), record.as_bytes());
    }

    /// Adds those of a worker's encoded `records` that the application has asked for.
    ///
    /// Each follows a copy of its external correlations. PyTorch reads buffers in the order of their addresses, and
    /// attributes a kernel only to a correlation that it has already read.
    pub fn add_gpu_records(&self, records: &mut [u8]) {
        let (accepted_kinds, pending) = (self.accepted_kinds.load(Relaxed), &mut *self.pending.lock());
        let recent = self.recent_correlations.lock();
        for record in activity::iter_records(records).filter(|record| accepted_kinds >> record.kind() & 1 == 1) {
            let id: u32 = activity::find_layout(record.kind()).map_or(0, |layout| record.get(layout.correlation_id));
            let later = recent.range(recent.partition_point(|other| other.correlation_id < id)..);
            for correlation in later.take_while(|other| other.correlation_id == id) {
                activity::append_record(pending, correlation.as_bytes());
            }
            activity::append_record(pending, record.0);
        }
    }

    /// Returns the size of a delivered record of `record_kind`, which depends on the version of CUPTI.
    pub fn get_record_size(&self, record_kind: u32) -> Option<usize> {
        self.record_sizes.get(record_kind as usize).map(|size| size.load(Relaxed)).filter(|&size| size != 0)
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending.lock().len()
    }

    /// Delivers all pending records, and stops accepting the kinds that have been disabled.
    pub fn flush(&self) {
        self.accepted_kinds.store(self.enabled_kinds(), Relaxed);
        self.deliver_records();
    }

    /// Returns the buffer that is held, and as many more as the pending records need.
    pub fn deliver_records(&self) {
        let delivery = &mut *self.delivery.lock();
        let mut encoded = std::mem::take(&mut *self.pending.lock());
        let (clock, first_sample) = *self.clock.lock();
        let last_sample = sample_clock(clock);
        let mut records = activity::iter_records(&mut encoded).peekable();
        loop {
            if records.peek().is_some() {
                delivery.request_buffer();
            }
            let (Some(buffer), Some((_, complete))) = (delivery.buffer.take(), delivery.callbacks) else { break };
            let (start, mut valid_bytes) = (buffer.address as *mut u8, 0);
            let mut may_split = false;
            for _ in 0..if buffer.max_records == 0 { usize::MAX } else { buffer.max_records } {
                let is_correlation = |record: &Record| record.kind() == kind::EXTERNAL_CORRELATION;
                let Some(mut record) = records.next_if(|record| {
                    let len =
                        if may_split && is_correlation(record) { CORRELATED_RECORD_BYTES } else { record.0.len() };
                    valid_bytes + len <= buffer.len
                }) else {
                    break;
                };
                may_split = !is_correlation(&record);
                record.convert_timestamps(|timestamp| first_sample.interpolate(last_sample, timestamp));
                self.record_sizes[record.kind() as usize].store(record.0.len(), Relaxed);
                // SAFETY: the record fits in the buffer.
                unsafe { start.add(valid_bytes).copy_from_nonoverlapping(record.0.as_ptr(), record.0.len()) };
                valid_bytes += record.0.len();
            }
            // SAFETY: the application has registered the function.
            unsafe { complete(0, 0, start, buffer.len, valid_bytes) };
            if valid_bytes == 0 {
                break;
            }
        }
        self.dropped_count.fetch_add(records.count(), Relaxed);
        self.hold_buffer(delivery);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    thread_local! {
        static DELIVERED: RefCell<Vec<Vec<u32>>> = RefCell::default();
    }

    /// Provides two buffers, each with capacity for two external correlation records.
    unsafe extern "C" fn request_buffer(buffer: &mut *mut u8, len: &mut usize, _: &mut usize) {
        if DELIVERED.with_borrow(Vec::len) < 2 {
            (*buffer, *len) = (vec![0u32; 14].leak().as_mut_ptr().cast(), 56);
        }
    }

    unsafe extern "C" fn complete_buffer(_: usize, _: u32, buffer: *mut u8, _: usize, valid_bytes: usize) {
        let words = std::slice::from_raw_parts(buffer.cast::<u32>(), valid_bytes / 4);
        DELIVERED.with_borrow_mut(|delivered| delivered.push(words.chunks(6).map(|record| record[2]).collect()));
    }

    #[test]
    fn records_without_a_buffer_are_counted_as_dropped() {
        let (buffers, thread) = (ActivityBuffers::default(), ThreadProfile::default());
        buffers.set_callbacks(request_buffer, complete_buffer);
        buffers.set_kind(kind::EXTERNAL_CORRELATION, true);
        thread.external_ids.replace(vec![(3, 10), (4, 20), (3, 11)]);
        (0..3).for_each(|_| buffers.add_external_correlations(&thread));
        buffers.flush();
        assert_eq!((DELIVERED.take(), buffers.dropped_count.into_inner()), (vec![vec![11, 20]; 2], 2));
    }

    #[test]
    fn kernel_follows_its_external_correlation() {
        let (buffers, thread) = (ActivityBuffers::default(), ThreadProfile::default());
        [kind::EXTERNAL_CORRELATION, kind::KERNEL].into_iter().for_each(|kind| buffers.set_kind(kind, true));
        for correlation_id in [6, 5, 7] {
            thread.correlation_id.set(correlation_id);
            thread.external_ids.replace(vec![(3, u64::from(correlation_id) * 10)]);
            buffers.add_external_correlations(&thread);
        }
        let (mut kernel, mut records) = ([0; 32], Vec::new());
        (kernel[0], kernel[23]) = (kind::KERNEL, 5);
        activity::append_record(&mut records, kernel.as_bytes());
        buffers.add_gpu_records(&mut records);
        let pending = &mut *buffers.pending.lock();
        let added: Vec<(_, u64)> =
            activity::iter_records(pending).map(|record| (record.kind(), record.get(8))).collect();
        assert_eq!(added[3..], [(kind::EXTERNAL_CORRELATION, 50), (kind::KERNEL, 0)]);
    }

    #[test]
    fn function_setting_lasts_until_its_kind_is_set() {
        let buffers = ActivityBuffers::default();
        buffers.set_kind(kind::RUNTIME, true);
        buffers.set_function(kind::RUNTIME, 17, false);
        assert_eq!([17, 18].map(|id| buffers.is_function_recorded(kind::RUNTIME, id)), [false, true]);
        buffers.set_kind(kind::RUNTIME, true);
        assert!(buffers.is_function_recorded(kind::RUNTIME, 17));
    }
}
