//! The workers that have a client: those that this daemon started, and those that it adopted after a restart.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use outboard_common::warn_rate_limited;
use outboard_link::{Handoff, LinkError, send_descriptors};
use outboard_protocol::daemon::Assignment;
use outboard_protocol::{Secret, accounting, encode};
use parking_lot::Mutex;
use tokio::net::UnixStream;

use super::launch::IdleWorker;
use super::records::{ClientInfo, RecordDirectory, WorkerRecord};
use crate::accounts::{AccountRegistry, Process, WorkerSlot};
use crate::broker::FdBroker;
use crate::history::{UsageRecorder, get_unix_millis};

/// An adopted worker is not a child of this process, so its exit is detected by polling.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A worker that has account slots, but no client yet. The process exits when this is dropped.
pub struct ReservedWorker {
    pub(super) worker: IdleWorker,
    pub(super) slots: Vec<WorkerSlot>,
    pub(super) is_cuda: bool,
}

pub struct RunningWorker {
    pub record: WorkerRecord,
    /// The worker receives its client's links on the other end.
    handoff_socket: OwnedFd,
    has_write_failed: AtomicBool,
}

pub struct RunningWorkers {
    workers: Mutex<Vec<Arc<RunningWorker>>>,
    /// `None` on a private server.
    records: Option<RecordDirectory>,
    broker: Arc<FdBroker>,
    recorder: Arc<UsageRecorder>,
}

impl ReservedWorker {
    pub fn pid(&self) -> u32 {
        self.worker.process.pid
    }
}

impl RunningWorker {
    pub fn pid(&self) -> u32 {
        self.record.process.pid
    }

    pub fn send_link(&self, handoff: Handoff) -> Result<(), LinkError> {
        handoff.send(self.handoff_socket.as_fd())
    }
}

impl RunningWorkers {
    /// Adopts the workers that a previous daemon recorded in `state_directory`.
    pub fn restore(
        accounts: &Arc<AccountRegistry>,
        recorder: Arc<UsageRecorder>,
        state_directory: Option<&Path>,
    ) -> anyhow::Result<Arc<Self>> {
        let open_records = |directory: &Path| {
            let path = directory.join("workers");
            RecordDirectory::open(&path).with_context(|| format!("cannot open {}", path.display()))
        };
        let records = state_directory.map(open_records).transpose()?;
        let workers = Arc::new(Self { workers: Mutex::default(), records, broker: Arc::default(), recorder });
        if let Some(records) = &workers.records {
            for record in records.load_live_records().context("cannot read the records of running workers")? {
                let process = record.process;
                if let Err(error) = workers.adopt_worker(accounts, record, records.connect_to_worker(process.pid)) {
                    log::warn!("killing worker {}, which cannot be adopted: {error}", process.pid);
                    process.kill();
                }
            }
        }
        Ok(workers)
    }

    pub fn find_worker(&self, tenant: &str, token: &Secret) -> Option<Arc<RunningWorker>> {
        let workers = self.workers.lock();
        workers.iter().find(|worker| worker.record.tenant() == tenant && worker.record.token == *token).cloned()
    }

    pub fn list_workers(&self) -> Vec<Arc<RunningWorker>> {
        self.workers.lock().clone()
    }

    pub(super) fn count_workers(&self, tenant: &str) -> usize {
        self.workers.lock().iter().filter(|worker| worker.record.tenant() == tenant).count()
    }

    /// Gives `reserved` its client. The worker then runs until the client exits, even if the daemon does.
    pub fn attach_client(
        self: &Arc<Self>,
        reserved: ReservedWorker,
        token: Secret,
        client: ClientInfo,
        handoff: Handoff,
    ) -> Result<(), LinkError> {
        let ReservedWorker { worker: IdleWorker { process, control, exit_task, .. }, slots, is_cuda } = reserved;
        let slot_records = slots.iter().map(|slot| (slot.account.spec(), slot.index)).collect();
        let record = WorkerRecord { process, is_cuda, token, slots: slot_records, client };
        // A full state directory must not stop the program. It only keeps a restarted daemon from adopting the worker.
        let create_listener = |records: &RecordDirectory| {
            let result = records.create_listener(process.pid);
            result
                .inspect_err(|error| warn_rate_limited!("cannot create the socket of worker {}: {error}", process.pid))
        };
        let listener = self.records.as_ref().and_then(|records| create_listener(records).ok());
        let worker =
            self.register_worker(record, &slots, control, listener).inspect(|worker| self.write_record(worker));
        self.recorder.add_worker(process, &slots, is_cuda, get_unix_millis());
        self.clean_up_after(async { _ = exit_task.await }, process, slots);
        worker?.send_link(handoff)
    }

    fn write_record(&self, worker: &RunningWorker) {
        let result = self.records.as_ref().map_or(Ok(()), |records| records.write_record(&worker.record));
        worker.has_write_failed.store(result.is_err(), Relaxed);
        if let Err(error) = result {
            warn_rate_limited!("cannot write the record of worker {}: {error}; retrying", worker.pid());
        }
    }

    pub fn retry_record_writes(&self) {
        let workers = self.workers.lock();
        workers
            .iter()
            .filter(|worker| worker.has_write_failed.load(Relaxed))
            .for_each(|worker| self.write_record(worker));
    }

    fn adopt_worker(
        self: &Arc<Self>,
        accounts: &Arc<AccountRegistry>,
        record: WorkerRecord,
        control: io::Result<UnixStream>,
    ) -> anyhow::Result<()> {
        let (process, mut slots) = (record.process, Vec::new());
        for (spec, index) in &record.slots {
            let slot = accounts.reserve_slot(accounts.open_account(spec.clone())?, record.is_cuda, Some(*index))?;
            slot.set_process(process);
            slots.push(slot);
        }
        let worker = self.register_worker(record, &slots, control?, None)?;
        let start_seconds = worker.record.client.connected_at.max(process.get_start_time());
        self.recorder.add_worker(process, &slots, worker.record.is_cuda, start_seconds * 1000);
        let wait_for_exit = async move {
            while process.is_alive() {
                tokio::time::sleep(EXIT_POLL_INTERVAL).await;
            }
        };
        self.clean_up_after(wait_for_exit, process, slots);
        Ok(())
    }

    /// Sends the worker its assignment, and starts serving its broker requests.
    fn register_worker(
        &self,
        record: WorkerRecord,
        slots: &[WorkerSlot],
        control: UnixStream,
        listener: Option<OwnedFd>,
    ) -> Result<Arc<RunningWorker>, LinkError> {
        let is_swappable = record.is_cuda && record.slots.iter().all(|(spec, _)| spec.is_swappable);
        let swap_page_fd = slots.first().and_then(WorkerSlot::swap_page_fd).filter(|_| is_swappable);
        let assignment = Assignment {
            is_swappable: swap_page_fd.is_some(),
            page_version: accounting::VERSION,
            tenant: record.tenant().into(),
            devices: record.slots.iter().map(|(spec, index)| (spec.device.clone(), *index)).collect(),
            server: self.records.as_ref().map(|records| records.server_id),
        };
        let (daemon_end, worker_end) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        // A worker that does not read must not block the daemon.
        let handoff_socket = std::os::unix::net::UnixStream::from(daemon_end);
        handoff_socket.set_nonblocking(true)?;
        let page_fds = slots.iter().map(WorkerSlot::page_fd).chain(swap_page_fd).map(|fd| fd.as_raw_fd());
        let socket_fds = [&worker_end].into_iter().chain(&listener).map(AsRawFd::as_raw_fd);
        send_descriptors(control.as_fd(), &encode(&assignment), &page_fds.chain(socket_fds).collect::<Vec<_>>())?;
        let lease_key = record.client.credentials.get_lease_key().cloned();
        tokio::spawn(self.broker.clone().serve_worker(assignment.tenant, lease_key, control));
        let worker =
            Arc::new(RunningWorker { record, handoff_socket: handoff_socket.into(), has_write_failed: false.into() });
        self.workers.lock().push(worker.clone());
        Ok(worker)
    }

    /// Keeps `slots` and the worker's files until `exit` completes.
    fn clean_up_after(self: &Arc<Self>, exit: impl Future + Send + 'static, process: Process, slots: Vec<WorkerSlot>) {
        let running = self.clone();
        tokio::spawn(async move {
            exit.await;
            running.workers.lock().retain(|worker| worker.record.process != process);
            running.records.iter().for_each(|records| records.remove_files(process.pid));
            running.recorder.remove_worker(process, &slots);
            drop(slots);
        });
    }
}
