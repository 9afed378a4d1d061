//! Asynchronous transfers between copy-only memory and the worker's buffer for it.
//!
//! The link's threads access such memory directly. They must never touch paged memory, because resolving the fault
//! would need those same threads. So once a region has become coherent, its remaining transfers pass through a
//! temporary buffer on the action thread.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Acquire, Release},
        },
    },
    time::Duration,
};

use outboard_calls::{
    Status,
    wire::{MAX_INLINE_BYTES, RequestHeader, WorkerMessage, flag, notice},
};
use outboard_link::{Direction, TransferHandle, TransferRange};
use outboard_session::{ReaderGuard, Session};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rangemap::RangeSet;

use crate::{error::CudaResult, memory::staging::SEMAPHORES_PER_DIRECTION, rpc::connection};

pub type Action = Box<dyn FnOnce() + Send>;

/// A stream, with what determines whether it implicitly waits for another.
#[derive(Clone, Copy)]
pub struct StreamOrder {
    stream: usize,
    is_blocking: bool,
}

impl StreamOrder {
    pub fn from_header(header: &RequestHeader) -> Self {
        Self { stream: header.stream, is_blocking: !header.has_flag(flag::NON_BLOCKING) }
    }

    fn may_follow(self, other: Self) -> bool {
        self.stream == other.stream || self.is_blocking && other.is_blocking
    }
}

enum Progress {
    /// The stream has not reached it.
    Queued,
    /// The stream has not reached it, and there is no data: this runs instead.
    Marker(Action),
    Fetching(TransferHandle),
    /// The action thread has it.
    Redirected,
}

struct PendingDownload {
    /// `None` once any stream may have come to wait for it through an event.
    order: Option<StreamOrder>,
    range: TransferRange,
    progress: Progress,
    _reader: Option<ReaderGuard>,
}

impl PendingDownload {
    fn overlaps(&self, addresses: &Range<usize>) -> bool {
        self.range.len > 0 && overlap(&get_local_range(self.range), addresses)
    }

    fn may_precede(&self, order: Option<StreamOrder>) -> bool {
        order.zip(self.order).is_none_or(|(later, earlier)| later.may_follow(earlier))
    }
}

fn get_local_range(range: TransferRange) -> Range<usize> {
    range.local..range.local + range.len
}

fn overlap(left: &Range<usize>, right: &Range<usize>) -> bool {
    left.start < right.end && right.start < left.end
}

#[derive(Default)]
struct State {
    downloads: BTreeMap<usize, PendingDownload>,
    next_id: usize,
    /// The addresses of regions that were copy-only, and are now coherent.
    coherent: RangeSet<usize>,
    /// One entry for each [`DirectAccess`].
    direct_ranges: Vec<Range<usize>>,
}

pub struct Transfers {
    session: &'static Session,
    state: Mutex<State>,
    progress: Condvar,
    has_downloads: AtomicBool,
    /// The worker has reported a download whose bytes are not yet in place.
    has_reported: AtomicBool,
    /// A pending download's destination has become coherent.
    has_coherent_destination: AtomicBool,
    /// How many operations may be blocking a stream until the CPU has acted.
    pub host_dependency_count: AtomicUsize,
    actions: OnceLock<std::io::Result<std::sync::mpsc::Sender<Action>>>,
}

/// While this exists, its range stays copy-only.
pub struct DirectAccess(&'static Transfers, Range<usize>);

impl Drop for DirectAccess {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state
            .direct_ranges
            .iter()
            .position(|range| *range == self.1)
            .map(|index| state.direct_ranges.swap_remove(index));
        self.0.progress.notify_all();
    }
}

impl Transfers {
    pub fn new(session: &'static Session) -> Self {
        Self {
            session,
            state: Mutex::default(),
            progress: Condvar::new(),
            has_downloads: false.into(),
            has_reported: false.into(),
            has_coherent_destination: false.into(),
            host_dependency_count: 0.into(),
            actions: OnceLock::new(),
        }
    }

    /// Removes the downloads that have been fetched, and updates the flags that are read without the lock.
    fn refresh(&self, State { downloads, coherent, .. }: &mut State) {
        if self.has_reported.load(Acquire) {
            downloads.retain(|_, download| !matches!(&download.progress, Progress::Fetching(fetch) if fetch.is_done()));
            let is_reported =
                |download: &PendingDownload| matches!(download.progress, Progress::Fetching(_) | Progress::Redirected);
            self.has_reported.store(downloads.values().any(is_reported), Release);
        }
        self.has_downloads.store(!downloads.is_empty(), Release);
        let is_coherent =
            |download: &PendingDownload| download.range.len > 0 && coherent.contains(&download.range.local);
        self.has_coherent_destination.store(!coherent.is_empty() && downloads.values().any(is_coherent), Release);
    }

    pub fn has_downloads(&self) -> bool {
        if self.has_reported.load(Acquire) {
            self.refresh(&mut self.state.lock());
        }
        self.has_downloads.load(Acquire)
    }

    /// Whether kernels can access memory that a pending download has yet to write.
    #[inline]
    pub fn has_coherent_destination(&self) -> bool {
        self.has_coherent_destination.load(Acquire)
    }

    pub fn has_download_into(&self, addresses: &Range<usize>) -> bool {
        self.has_downloads() && self.state.lock().downloads.values().any(|download| download.overlaps(addresses))
    }

    /// Records a download that is about to be queued, and returns its id unless too many are pending.
    pub fn begin_download(&self, range: TransferRange, order: StreamOrder) -> Option<usize> {
        self.insert(range, Some(order), Progress::Queued)
    }

    /// Like [`Self::begin_download`], for a position in a stream at which `action` runs on the action thread.
    pub fn begin_marker(&self, action: Action) -> Option<usize> {
        self.insert(
            TransferRange { direction: Direction::ToClient, local: 0, remote: 0, len: 0 },
            None,
            Progress::Marker(action),
        )
    }

    fn insert(&self, range: TransferRange, order: Option<StreamOrder>, progress: Progress) -> Option<usize> {
        let _reader = (!(1..=MAX_INLINE_BYTES).contains(&range.len)).then(|| self.session.keep_reader_active());
        let mut state = self.state.lock();
        let id = state.next_id;
        if state.downloads.first_key_value().is_some_and(|(&oldest, _)| id - oldest >= SEMAPHORES_PER_DIRECTION) {
            return None;
        }
        state.next_id += 1;
        state.downloads.insert(id, PendingDownload { order, range, progress, _reader });
        self.has_downloads.store(true, Release);
        self.has_coherent_destination.fetch_or(state.coherent.contains(&range.local), Release);
        self.session.wake_reader();
        Some(id)
    }

    pub fn remove_download(&self, id: usize) {
        let mut state = self.state.lock();
        state.downloads.remove(&id);
        self.refresh(&mut state);
        self.progress.notify_all();
    }

    /// Records that a stream is about to wait for an event.
    #[inline]
    pub fn mark_cross_stream_dependency(&self) {
        if self.has_downloads.load(Acquire) {
            self.state.lock().downloads.values_mut().for_each(|download| download.order = None);
        }
    }

    /// Handles the worker's report that a download is in its buffer. `payload` holds the bytes of a small one. If the
    /// link's threads may not write them, `acquire` runs on the action thread first.
    pub fn on_download_complete(
        &'static self,
        message: &WorkerMessage,
        payload: &[u8],
        acquire: impl FnOnce() + Send + 'static,
    ) {
        let id = message.subject;
        let Some((range, order)) =
            self.state.lock().downloads.get(&id).map(|download| (download.range, download.order))
        else {
            return;
        };
        // A small download may be the flag for earlier ones. A large one must not overtake one into the same bytes.
        let is_inline = (1..=MAX_INLINE_BYTES).contains(&range.len);
        let mut state = self.lock_after_fetches(|earlier| {
            earlier.overlaps(&get_local_range(range)) || is_inline && earlier.may_precede(order)
        });
        let follows_redirected = self.has_reported.load(Acquire)
            && state.downloads.values().any(|earlier| matches!(earlier.progress, Progress::Redirected));
        let is_redirected =
            follows_redirected || message.detail == notice::FOLLOWS_UPDATE || state.coherent.contains(&range.local);
        let Some(mut download) = state.downloads.remove(&id) else { return };
        download.progress = match download.progress {
            Progress::Marker(action) => {
                self.refresh(&mut state);
                return self.run_action(action);
            }
            _ if is_redirected => {
                let payload = payload.to_vec();
                self.run_action(Box::new(move || {
                    acquire();
                    // SAFETY: removing a region waits for its reported downloads. A failure has closed the connection.
                    let _ = unsafe { self.write_download(range, &payload) };
                    self.remove_download(id);
                }));
                Progress::Redirected
            }
            _ if is_inline => {
                // SAFETY: removing a region removes its downloads, under the lock.
                let _ = unsafe { self.write_download(range, payload) };
                return self.refresh(&mut state);
            }
            // SAFETY: removing a region waits for its reported downloads.
            _ => Progress::Fetching(unsafe { self.session.bulk.start_transfer(range, None) }),
        };
        state.downloads.insert(id, download);
        self.has_reported.store(true, Release);
    }

    unsafe fn write_download(&'static self, range: TransferRange, payload: &[u8]) -> CudaResult {
        if payload.len() != range.len {
            return self.transfer(range);
        }
        (range.local as *mut u8).copy_from_nonoverlapping(payload.as_ptr(), payload.len());
        Ok(())
    }

    /// Runs `action` on the action thread, after all earlier ones. It must not wait for the GPU.
    fn run_action(&self, action: Action) {
        let queue = self.actions.get_or_init(|| {
            let (sender, receiver) = std::sync::mpsc::channel::<Action>();
            outboard_link::spawn_thread("outboard-actions", move || receiver.into_iter().for_each(|action| action()))
                .map(|_| sender)
        });
        match queue {
            Ok(queue) => _ = queue.send(action),
            Err(error) => _ = self.session.mark_disconnected(error),
        }
    }

    /// Allows the link's threads to access `addresses`, unless that memory has become coherent.
    pub fn acquire_direct_access(&'static self, addresses: Range<usize>) -> Option<DirectAccess> {
        let mut state = self.state.lock();
        (!state.coherent.overlaps(&addresses)).then(|| {
            state.direct_ranges.push(addresses.clone());
            DirectAccess(self, addresses)
        })
    }

    /// Transfers `range`, whose local end is pageable or is or was copy-only, and waits for completion.
    pub unsafe fn transfer(&'static self, range: TransferRange) -> CudaResult {
        if let Some(_access) = self.acquire_direct_access(get_local_range(range)) {
            return connection::transfer_blocking(self.session, range, None);
        }
        let mut buffer = vec![0u8; range.len];
        let (memory, buffered) =
            (range.local as *mut u8, TransferRange { local: buffer.as_mut_ptr() as usize, ..range });
        if range.direction == Direction::ToWorker {
            memory.copy_to_nonoverlapping(buffer.as_mut_ptr(), range.len);
            return connection::transfer_blocking(self.session, buffered, None);
        }
        connection::transfer_blocking(self.session, buffered, None)
            .map(|()| memory.copy_from_nonoverlapping(buffer.as_ptr(), range.len))
    }

    /// Returns once the link's threads have stopped accessing `addresses`, and keeps them from starting again.
    pub fn mark_coherent(&self, addresses: Range<usize>) {
        self.state.lock().coherent.insert(addresses.clone());
        let mut state = self.lock_after_fetches(|download| download.overlaps(&addresses));
        self.progress
            .wait_while(&mut state, |state| state.direct_ranges.iter().any(|range| overlap(range, &addresses)));
        self.refresh(&mut state);
    }

    /// Ends all transfers for the memory at `addresses`, which is about to be freed.
    pub fn remove_region(&self, addresses: Range<usize>) {
        let _ = self.wait_for_reported(|download| download.overlaps(&addresses));
        let mut state = self.state.lock();
        state.downloads.retain(|_, download| !download.overlaps(&addresses));
        state.coherent.remove(addresses);
        self.refresh(&mut state);
    }

    /// Waits for the fetches that the link's threads have started. Any thread may call this.
    pub fn wait_for_fetches(&self) {
        if self.has_reported.load(Acquire) {
            drop(self.lock_after_fetches(|_| true));
        }
    }

    /// Waits until the reported downloads are in place. With `order`, it leaves out those that this stream cannot have
    /// waited for. The action thread, the pager and the link's threads must not call this.
    #[inline]
    pub fn wait_for_downloads(&self, order: Option<StreamOrder>) -> CudaResult {
        if !self.has_reported.load(Acquire) {
            return self.session.check_connected();
        }
        let order = order.filter(|_| self.host_dependency_count.load(Acquire) == 0);
        self.wait_for_reported(|download| download.may_precede(order))
    }

    fn wait_for_reported(&self, is_relevant: impl Fn(&PendingDownload) -> bool) -> Result<(), Status> {
        const CONNECTION_CHECK_INTERVAL: Duration = Duration::from_millis(100);
        let mut state = self.lock_after_fetches(&is_relevant);
        let is_awaited = |(_, download): &(_, &PendingDownload)| {
            matches!(download.progress, Progress::Redirected) && is_relevant(download)
        };
        let ids: Vec<usize> = state.downloads.iter().filter(is_awaited).map(|(&id, _)| id).collect();
        while ids.iter().any(|id| state.downloads.contains_key(id)) && self.session.check_connected().is_ok() {
            self.progress.wait_for(&mut state, CONNECTION_CHECK_INTERVAL);
        }
        self.session.check_connected()
    }

    fn lock_after_fetches(&self, is_relevant: impl Fn(&PendingDownload) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if self.has_reported.load(Acquire) {
            let get_fetch = |download: &PendingDownload| match &download.progress {
                Progress::Fetching(fetch) if is_relevant(download) => Some(fetch.clone()),
                _ => None,
            };
            let fetches: Vec<_> = state.downloads.values().filter_map(get_fetch).collect();
            let result =
                MutexGuard::unlocked(&mut state, || fetches.iter().try_for_each(|fetch| self.session.bulk.wait(fetch)));
            let _ = result.map_err(|error| self.session.mark_disconnected(error));
            self.refresh(&mut state);
        }
        state
    }
}
