//! Events that the application created or opened, and what is known about their last record.

use std::time::Instant;

use outboard_calls::{Event, types::Context};
use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};

/// Bounds the work that is added to one round trip.
const MAX_PENDING_TIMERS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// The application has not recorded it. If its handle is reused, the driver still has an earlier record.
    Unrecorded,
    /// `request_count` is the worker's, just after the record.
    Recorded {
        time: Instant,
        request_count: usize,
    },
    Complete,
}

/// One record of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordId {
    pub event: Event,
    serial_number: u64,
}

#[derive(Clone, Copy)]
pub struct EventState {
    pub context: Context,
    pub flags: u32,
    /// Other processes can observe the event, so calls on it are never posted.
    pub is_interprocess: bool,
    /// The event was last recorded while a capture was active, so waiting for it can fail.
    pub may_be_captured: bool,
    pub progress: Progress,
    pub record: RecordId,
    /// The start of the last interval that the application measured up to this event.
    timer_start: Option<Event>,
    /// The milliseconds from a record of `timer_start` to `record`.
    elapsed: Option<(RecordId, f32)>,
}

#[derive(Default)]
struct EventTable {
    events: FxHashMap<Event, EventState>,
    last_serial_number: u64,
    /// The events that have a `timer_start`, and have been recorded since their interval was last measured.
    pending_timers: FxHashSet<Event>,
}

impl EventTable {
    fn create_record_id(&mut self, event: Event) -> RecordId {
        self.last_serial_number += 1;
        RecordId { event, serial_number: self.last_serial_number }
    }

    /// Returns the event of `record`, unless it has been recorded again or destroyed.
    fn find_current(&mut self, record: RecordId) -> Option<&mut EventState> {
        self.events.get_mut(&record.event).filter(|state| state.record == record)
    }
}

#[derive(Default)]
pub struct EventRegistry(RwLock<EventTable>);

impl EventRegistry {
    pub fn insert(&self, event: Event, context: Context, flags: u32, is_interprocess: bool) {
        let mut table = self.0.write();
        let (record, progress) = (table.create_record_id(event), Progress::Unrecorded);
        let (may_be_captured, timer_start, elapsed) = (false, None, None);
        let state =
            EventState { context, flags, is_interprocess, may_be_captured, progress, record, timer_start, elapsed };
        table.events.insert(event, state);
    }

    #[inline]
    pub fn get(&self, event: Event) -> Option<EventState> {
        self.0.read().events.get(&event).copied()
    }

    /// Must follow the request that records `event`, so that a reply about the previous record cannot complete this one.
    #[inline]
    pub fn mark_recorded(&self, event: Event, may_be_captured: bool, request_count: usize) {
        let mut table = self.0.write();
        let record = table.create_record_id(event);
        let Some(state) = table.events.get_mut(&event) else { return };
        let progress = Progress::Recorded { time: Instant::now(), request_count };
        *state = EventState { may_be_captured, progress, record, elapsed: None, ..*state };
        if state.timer_start.is_some() && table.pending_timers.len() < MAX_PENDING_TIMERS {
            table.pending_timers.insert(event);
        }
    }

    pub fn mark_complete(&self, record: RecordId) {
        if let Some(state) = self.0.write().find_current(record).filter(|state| state.progress != Progress::Unrecorded)
        {
            state.progress = Progress::Complete;
        }
    }

    /// Stores the interval between two records, which are therefore complete.
    pub fn set_elapsed_time(&self, start: RecordId, end: RecordId, milliseconds: f32) {
        [start, end].into_iter().for_each(|record| self.mark_complete(record));
        if let Some(state) = self.0.write().find_current(end) {
            (state.timer_start, state.elapsed) = (Some(start.event), Some((start, milliseconds)));
        }
    }

    pub fn get_elapsed_time(&self, start: RecordId, end: RecordId) -> Option<f32> {
        let (measured_from, milliseconds) = self.get(end.event).filter(|state| state.record == end)?.elapsed?;
        (measured_from == start).then_some(milliseconds)
    }

    /// Removes and returns the intervals in `context` that the application will probably measure again.
    pub fn take_pending_timers(&self, context: Context) -> Vec<[RecordId; 2]> {
        let EventTable { events, pending_timers, .. } = &mut *self.0.write();
        let find_measurable = |event: Event| {
            let is_measurable = |state: &&EventState| {
                state.context == context && !state.may_be_captured && state.progress != Progress::Unrecorded
            };
            events.get(&event).filter(is_measurable)
        };
        let find_interval = |end| {
            let end = find_measurable(end).filter(|end| end.elapsed.is_none())?;
            Some([find_measurable(end.timer_start?)?.record, end.record])
        };
        pending_timers.drain().filter_map(find_interval).collect()
    }

    pub fn remove(&self, event: Event) -> Option<EventState> {
        self.0.write().events.remove(&event)
    }

    /// Removes every event of `context`.
    pub fn remove_context(&self, context: Context) {
        self.0.write().events.retain(|_, event| event.context != context);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: Context = 0x10;
    const START: Event = Event(0x20);
    const END: Event = Event(0x30);

    fn create_registry() -> EventRegistry {
        let events = EventRegistry::default();
        [START, END].into_iter().for_each(|event| events.insert(event, CONTEXT, 0, false));
        events
    }

    fn record_event(events: &EventRegistry, event: Event) -> RecordId {
        events.mark_recorded(event, false, 0);
        events.get(event).unwrap().record
    }

    #[test]
    fn reply_about_an_earlier_record_is_ignored() {
        let events = create_registry();
        for (record, expected) in [(record_event(&events, END), false), (record_event(&events, END), true)] {
            events.mark_complete(record);
            assert_eq!(events.get(END).unwrap().progress == Progress::Complete, expected);
        }
    }

    #[test]
    fn new_record_of_either_event_discards_the_interval() {
        for recorded_again in [START, END] {
            let events = create_registry();
            let [start, end] = [START, END].map(|event| record_event(&events, event));
            events.set_elapsed_time(start, end, 1.5);
            assert_eq!(events.get_elapsed_time(start, end), Some(1.5));
            record_event(&events, recorded_again);
            let [start, end] = [START, END].map(|event| events.get(event).unwrap().record);
            assert_eq!(events.get_elapsed_time(start, end), None);
        }
    }

    #[test]
    fn measured_interval_is_pending_after_its_next_record() {
        let events = create_registry();
        events.set_elapsed_time(record_event(&events, START), record_event(&events, END), 1.5);
        assert!(events.take_pending_timers(CONTEXT).is_empty());
        let records = [START, END].map(|event| record_event(&events, event));
        assert_eq!(events.take_pending_timers(CONTEXT), [records]);
        assert!(events.take_pending_timers(CONTEXT).is_empty());
    }
}
