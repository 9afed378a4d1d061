//! The open records, and the workers whose counters add to them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use outboard_common::warn_rate_limited;
use outboard_protocol::Response;
use outboard_protocol::lease::{HistoryPage, HistoryQuery, MILLIS_PER_DAY, Usage};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::record::{Record, Totals, get_unix_millis};
use super::writer::{Checkpoint, MAX_UNWRITTEN_RECORDS, Message, Recovered, Writer};
use crate::accounts::{Account, Process, WorkerSlot};
use crate::gpus::Inventory;
use crate::refusal::refuse_unavailable;

/// A power failure loses at most this much of each open record.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);

pub struct UsageRecorder {
    state: Mutex<RecorderState>,
    /// `None` on a private server, which keeps no records.
    writer: Option<SyncSender<Message>>,
    inventory: Arc<Inventory>,
}

#[derive(Default)]
struct RecorderState {
    /// Keyed by record ID.
    open_records: BTreeMap<String, OpenRecord>,
    /// It is discarded at the first checkpoint, when all surviving leases and workers have been adopted.
    recovered: Recovered,
    last_checkpoint_at: Option<Instant>,
}

struct OpenRecord {
    record: Record,
    updated_at: Instant,
    /// The duration up to `updated_at`. It comes from the monotonic clock, because the system clock may be stepped.
    duration: Duration,
    /// Keyed by [`get_worker_key`].
    meters: BTreeMap<String, WorkerMeter>,
}

struct WorkerMeter {
    account: Arc<Account>,
    slot_index: usize,
    /// The counter values that have been added to a record.
    recorded: Usage,
}

fn get_worker_key(process: Process, slot: &WorkerSlot) -> String {
    format!("{process}/{}", slot.account.spec().device)
}

impl OpenRecord {
    fn update(&mut self, inventory: &Inventory) {
        let record = &mut self.record;
        self.duration += std::mem::replace(&mut self.updated_at, Instant::now()).elapsed();
        record.end = get_unix_millis();
        record.start = record.end.saturating_sub(self.duration.as_millis().try_into().unwrap_or(u64::MAX));
        if let Some(device) = inventory.devices().iter().find(|device| device.uuid == record.device) {
            (record.device_memory, record.mig) = (device.memory, device.profile.clone());
        }
        for WorkerMeter { account, slot_index, recorded } in self.meters.values_mut() {
            let current = account.get_worker_usage(*slot_index);
            for (total, recorded, current) in [
                (&mut record.busy_micros, &mut recorded.busy_micros, current.busy_micros),
                (&mut record.received, &mut recorded.received, current.received),
                (&mut record.sent, &mut recorded.sent, current.sent),
            ] {
                *total = total.saturating_add(current.saturating_sub(*recorded));
                *recorded = current.max(*recorded);
            }
            if record.holder.is_empty() {
                record.memory = record.memory.max(current.memory);
            }
        }
    }

    /// Returns the record so far, and continues with its next part.
    fn start_next_part(&mut self) -> Record {
        let (part, start) = (self.record.part + 1, self.record.end);
        let next = Record { part, start, busy_micros: 0, received: 0, sent: 0, ..self.record.clone() };
        self.duration = Duration::ZERO;
        std::mem::replace(&mut self.record, next)
    }
}

impl UsageRecorder {
    pub fn start(state_directory: Option<&Path>, inventory: Arc<Inventory>) -> io::Result<Arc<Self>> {
        let (mut state, mut writer_sender) = (RecorderState::default(), None);
        if let Some(directory) = state_directory {
            let ((writer, recovered), (sender, receiver)) =
                (Writer::open(&directory.join("usage")), sync_channel(MAX_UNWRITTEN_RECORDS / 16));
            outboard_link::spawn_thread("usage", move || writer.run(&receiver))?;
            (state.recovered, writer_sender) = (recovered, Some(sender));
        }
        Ok(Arc::new(Self { state: state.into(), writer: writer_sender, inventory }))
    }

    fn send_message(&self, message: Message) {
        if self.writer.as_ref().is_some_and(|writer| writer.try_send(message).is_err()) {
            warn_rate_limited!("dropping usage records, because the state directory does not respond");
        }
    }

    fn append_record(&self, record: Record) {
        if !record.is_unused() {
            self.send_message(Message::Append(record));
        }
    }

    /// Opens `record`, which began at `record.start`, or continues the previous daemon's record with that ID.
    pub fn start_record(&self, mut record: Record) {
        let (mut state, now) = (self.state.lock(), get_unix_millis());
        if let Some(&(part, end)) = state.recovered.last_parts.get(&record.id) {
            (record.part, record.start) = (part + 1, end);
        }
        // A lease survives a reboot, but the time in which the machine was off is not usage.
        let duration_millis = state.recovered.last_uptime_millis.unwrap_or(now).saturating_sub(record.start);
        let (id, duration) = (record.id.clone(), Duration::from_millis(duration_millis));
        state
            .open_records
            .insert(id, OpenRecord { record, updated_at: Instant::now(), duration, meters: BTreeMap::new() });
    }

    pub fn finish_record(&self, id: &str) {
        if let Some(mut open) = self.state.lock().open_records.remove(id) {
            open.update(&self.inventory);
            self.append_record(open.record);
        }
    }

    /// Adds the usage of a worker to the records of its leases, or else to new ones. `start_millis` is when it got its
    /// client.
    pub fn add_worker(&self, process: Process, slots: &[WorkerSlot], is_cuda: bool, start_millis: u64) {
        for (index, slot) in slots.iter().enumerate() {
            let (spec, key) = (slot.account.spec(), get_worker_key(process, slot));
            if spec.lease_id.is_none() && is_cuda {
                let (id, tenant, device, is_secondary) = (key.clone(), spec.tenant, spec.device, index > 0);
                self.start_record(Record {
                    id,
                    tenant,
                    device,
                    start: start_millis,
                    is_secondary,
                    ..Record::default()
                });
            }
            let mut state = self.state.lock();
            let (received, sent) = state.recovered.traffic.remove(&key).unwrap_or_default();
            if let Some(open) = state.open_records.get_mut(spec.lease_id.as_ref().unwrap_or(&key)) {
                let recorded = Usage { received, sent, ..Usage::default() };
                open.meters
                    .insert(key, WorkerMeter { account: slot.account.clone(), slot_index: slot.index, recorded });
            }
        }
    }

    /// Must be called before `slots` are dropped.
    pub fn remove_worker(&self, process: Process, slots: &[WorkerSlot]) {
        for slot in slots {
            let key = get_worker_key(process, slot);
            match slot.account.spec().lease_id {
                None => self.finish_record(&key),
                Some(lease_id) => self.state.lock().open_records.get_mut(&lease_id).into_iter().for_each(|open| {
                    open.update(&self.inventory);
                    open.meters.remove(&key);
                }),
            }
        }
    }

    /// Stores the open records, unless that was done recently. A record that spans midnight is split.
    pub fn write_checkpoint_if_due(&self) {
        let mut state = self.state.lock();
        if state.last_checkpoint_at.is_some_and(|time| time.elapsed() < CHECKPOINT_INTERVAL) {
            return;
        }
        (state.last_checkpoint_at, state.recovered) = (Some(Instant::now()), Recovered::default());
        let mut checkpoint = Checkpoint::default();
        for open in state.open_records.values_mut() {
            open.update(&self.inventory);
            if open.record.start / MILLIS_PER_DAY != open.record.end / MILLIS_PER_DAY {
                self.append_record(open.start_next_part());
            }
            checkpoint.records.extend(Some(open.record.clone()).filter(|record| !record.is_unused()));
            let meters = open.meters.iter();
            checkpoint
                .traffic
                .extend(meters.map(|(key, meter)| (key.clone(), (meter.recorded.received, meter.recorded.sent))));
        }
        self.send_message(Message::Checkpoint(checkpoint));
    }

    /// Returns all rows of the result, including the open records. With `tenant`, it includes only that tenant.
    pub async fn run_query(&self, query: HistoryQuery, tenant: Option<String>) -> Response<HistoryPage> {
        let mut totals = Totals { query, tenant, rows: BTreeMap::new() };
        for open in self.state.lock().open_records.values_mut() {
            open.update(&self.inventory);
            totals.add_record(&open.record, |_| !open.record.is_unused());
        }
        let (reply, result) = oneshot::channel();
        self.send_message(Message::Query(totals, reply));
        let result = result.await.map_err(|_| refuse_unavailable("the server has no usable state directory"))?;
        result.map_err(|error| refuse_unavailable(format!("cannot read the usage records: {error}")))
    }
}
