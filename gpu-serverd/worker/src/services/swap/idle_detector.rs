//! Finds out whether the worker has work on the GPU, without blocking on a kernel that never ends.

use std::collections::{BTreeMap, btree_map::Entry};

use outboard_calls::table::{prelude::*, *};

use crate::{driver, error::CudaResult};

#[derive(Default)]
pub struct IdleDetector {
    /// Each captures all work that its context had when it was recorded.
    events: BTreeMap<Context, Event>,
    /// The gate's call count at that time.
    recorded_call_count: Option<u64>,
}

impl IdleDetector {
    /// Returns `NOT_READY` if any of `contexts` has work. No call may be running, and no capture may be active.
    pub fn query_contexts(&mut self, contexts: &[Context], call_count: u64) -> CudaResult {
        if self.recorded_call_count != Some(call_count) {
            for &context in contexts {
                let event = match self.events.entry(context) {
                    Entry::Occupied(entry) => *entry.get(),
                    Entry::Vacant(entry) => *entry.insert(driver::with_context(context, driver::create_event)?),
                };
                // SAFETY: the call takes no pointers.
                driver::with_context(context, || unsafe {
                    driver::call(cuCtxRecordEvent { context, event: event.0 })
                })?;
            }
            self.recorded_call_count = Some(call_count);
        }
        self.events
            .iter()
            .try_for_each(|(&context, &event)| driver::with_context(context, || driver::query_event(event)))
    }

    /// Must precede any call that can destroy a context.
    pub fn destroy_events(&mut self) {
        std::mem::take(self).events.into_values().for_each(driver::destroy_event);
    }
}
