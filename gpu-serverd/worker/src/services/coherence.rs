//! Reports the GPU's writes to host memory that the client does not share: completed downloads, and changes to the
//! blocks that the client holds.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU32,
            Ordering::{Acquire, SeqCst},
        },
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use outboard_calls::wire::{MAX_INLINE_BYTES, WorkerMessage, notice};
use outboard_coherence::{
    HomeMemory, ScanReason,
    wire::{Command, Operation},
};
use outboard_link::{FlushMode, PollBackoff, SpinWait};
use parking_lot::Mutex;

use super::gpu_pause::GpuPause;
use crate::{connection::Connection, process::spawn_thread};

/// A download of up to this size is taken to be a flag for other data.
const MAX_FLAG_BYTES: usize = 8;

/// A device-to-host copy that has been enqueued. With an empty range, it only marks a position in a stream.
pub struct PendingDownload {
    pub id: usize,
    /// The GPU writes `value` here after the copy.
    pub flag: &'static AtomicU32,
    pub value: u32,
    pub range: Range<usize>,
    pub enqueued_at: Instant,
}

impl PendingDownload {
    fn is_complete(&self) -> bool {
        self.flag.load(Acquire) == self.value
    }

    /// Whether a delay in reporting it would idle the link or the GPU.
    fn is_urgent(&self) -> bool {
        self.range.is_empty() || self.range.len() > MAX_INLINE_BYTES
    }
}

pub struct Coherence {
    connection: Arc<Connection>,
    /// Held until what a scan found has been sent, so that no reply overtakes it.
    home: Mutex<HomeMemory<GpuPause>>,
    downloads: Mutex<Vec<PendingDownload>>,
    /// Whether there has ever been a download or a command.
    is_used: AtomicBool,
    writeback_thread: OnceLock<Thread>,
    is_writeback_parked: AtomicBool,
    /// The client is probably waiting for the next writeback.
    is_writeback_expected: AtomicBool,
}

impl Coherence {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self {
            connection,
            home: Mutex::default(),
            downloads: Mutex::default(),
            is_used: false.into(),
            writeback_thread: OnceLock::new(),
            is_writeback_parked: false.into(),
            is_writeback_expected: false.into(),
        }
    }

    fn wake_writeback(self: &Arc<Self>, is_urgent: bool) {
        let is_first = !self.is_used.swap(true, SeqCst);
        let is_newly_expected = is_urgent && !self.is_writeback_expected.swap(true, SeqCst);
        if is_first || is_newly_expected || self.is_writeback_parked.load(SeqCst) {
            let start = || {
                let coherence = self.clone();
                spawn_thread("writeback", move || coherence.run_writeback()).thread().clone()
            };
            self.writeback_thread.get_or_init(start).unpark();
        }
    }

    /// # Safety
    /// `download.range` stays mapped until the download is reported or cancelled.
    pub unsafe fn add_download(self: &Arc<Self>, download: PendingDownload) {
        let is_urgent = download.is_urgent();
        self.downloads.lock().push(download);
        self.wake_writeback(is_urgent);
    }

    /// Cancels the downloads whose destination or flag is in `range`, which is about to be freed.
    pub fn cancel_downloads(&self, range: &Range<usize>) {
        let _sending = self.home.lock();
        self.downloads.lock().retain(|download| {
            !range.contains(&download.range.start) && !range.contains(&(download.flag.as_ptr() as usize))
        });
    }

    /// # Safety
    /// See [`HomeMemory::execute`].
    pub unsafe fn execute(self: &Arc<Self>, command: &Command, data: *mut u8) -> u64 {
        let mut home = self.home.lock();
        // SAFETY: guaranteed by the caller.
        let sequence = unsafe { home.execute(command, data) };
        if matches!(command.operation, Operation::Read | Operation::Resend) {
            self.send_completed(&mut home, None);
        }
        drop(home);
        // A polling program waits for the answer to what it has just fetched or written.
        self.wake_writeback(matches!(command.operation, Operation::Read | Operation::Patch | Operation::AtomicPatch));
        sequence
    }

    /// Sends all completed GPU writes. The caller must then send a `FlushMode::Immediate` message.
    pub fn flush(&self) {
        if self.is_used.load(Acquire) {
            self.scan_and_send(ScanReason::Synchronization);
        }
    }

    fn scan_and_send(&self, reason: ScanReason) -> bool {
        let mut home = self.home.lock();
        if reason != ScanReason::Timer || home.is_periodic_scan_due() {
            home.scan(reason);
        }
        self.send_completed(&mut home, Some(reason))
    }

    /// Sends the updates that `home` holds, and the downloads that are complete. Either can be the flag for the other,
    /// so it scans again, for `rescan_reason`, after it has found a download. Returns whether it sent anything.
    fn send_completed(&self, home: &mut HomeMemory<GpuPause>, rescan_reason: Option<ScanReason>) -> bool {
        let mut completed = Vec::new();
        loop {
            let known_count = completed.len();
            completed.extend(self.downloads.lock().extract_if(.., |download| download.is_complete()));
            // A pass can also miss a download and find a later one.
            if completed.len() == known_count {
                break;
            }
            rescan_reason.into_iter().for_each(|reason| home.scan(reason));
        }
        completed.sort_by_key(|download| download.id);
        let updates = home.take_messages();
        let follows_update =
            |download: &&PendingDownload| !updates.is_empty() && download.range.len() <= MAX_FLAG_BYTES;
        completed
            .iter()
            .filter(|download| !follows_update(download))
            .for_each(|download| self.report_download(download, 0));
        updates.iter().for_each(|update| self.send_update(update, FlushMode::Deferred));
        completed
            .iter()
            .filter(follows_update)
            .for_each(|download| self.report_download(download, notice::FOLLOWS_UPDATE));
        !(completed.is_empty() && updates.is_empty())
    }

    fn report_download(&self, download: &PendingDownload, detail: usize) {
        let payload = match download.range.len() {
            // SAFETY: guaranteed by the caller of `add_download`.
            len @ 1..=MAX_INLINE_BYTES => unsafe { std::slice::from_raw_parts(download.range.start as _, len) },
            _ => &[],
        };
        let header =
            WorkerMessage { kind: notice::DOWNLOAD_COMPLETE, subject: download.id, detail, ..Default::default() };
        self.connection.send(header, payload, FlushMode::Deferred);
    }

    fn send_update(&self, update: &[u8], mode: FlushMode) {
        self.connection.send(WorkerMessage { kind: notice::MEMORY_UPDATE, ..Default::default() }, update, mode);
    }

    /// Scans periodically, for programs that poll memory and so that large downloads start early.
    fn run_writeback(&self) {
        /// Not parking at once saves a wake-up for each small download.
        const IDLE_TIMEOUT: Duration = Duration::from_millis(200);
        let (mut backoff, mut last_busy) = (PollBackoff::default(), Instant::now());
        loop {
            let delay = backoff.run(|| {
                let has_sent = self.scan_and_send(ScanReason::Timer);
                if has_sent {
                    self.send_update(&[], FlushMode::Immediate);
                }
                let blocks_stream = self.downloads.lock().iter().any(|download| download.range.is_empty());
                has_sent | blocks_stream | self.is_writeback_expected.swap(false, SeqCst)
            });
            self.is_writeback_parked.store(last_busy.elapsed() > IDLE_TIMEOUT, SeqCst);
            let has_downloads = !self.downloads.lock().is_empty();
            if has_downloads || self.home.lock().is_watching() {
                self.is_writeback_parked.store(false, SeqCst);
                last_busy = Instant::now();
            }
            if self.is_writeback_parked.load(SeqCst) {
                thread::park();
                (backoff, last_busy) = (PollBackoff::default(), Instant::now());
            } else if !self.spin_on_urgent_download(delay) {
                thread::park_timeout(delay);
            }
        }
    }

    /// Spins for up to `timeout` on a recently enqueued urgent download, since timer latency exceeds its transfer time.
    /// Returns `false` if the caller should sleep instead.
    fn spin_on_urgent_download(&self, timeout: Duration) -> bool {
        const MAX_AGE: Duration = Duration::from_millis(5);
        let is_due = |download: &&PendingDownload| download.is_urgent() && download.enqueued_at.elapsed() < MAX_AGE;
        let due = self.downloads.lock().iter().find(is_due).map(|download| (download.flag, download.value));
        let Some((flag, value)) = due else { return false };
        let (mut spin, start) = (SpinWait::new(timeout), Instant::now());
        while flag.load(Acquire) != value && spin.spin_once() {}
        flag.load(Acquire) == value || start.elapsed() >= timeout
    }
}
