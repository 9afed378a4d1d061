//! The cache's interface for the program's threads, and the pager thread that handles faults and the timer.

use std::{
    io,
    ops::Range,
    os::fd::AsFd,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::eventfd::{EfdFlags, EventFd},
};
use outboard_link::{GuardedFd, PollBackoff};
use parking_lot::{Mutex, MutexGuard};

use super::{
    activity::{Activity, Checkpoint, Scope},
    atomics::{self, GpuWaiter},
    channel::{Error, Inbox, Transport},
    pages::PageTable,
    region::{Contents, MemoryKind, Region},
    state::State,
    userfault::{Fault, Userfault},
};

/// The timer runs for this long after the last submission, so that a loop of launches and waits never has to wake it.
const TIMER_IDLE_TIMEOUT: Duration = Duration::from_millis(200);

/// The client's copy of all coherent host memory of one worker.
pub struct PageCache<T> {
    state: Mutex<State<T>>,
    inbox: Arc<Inbox>,
    activity: Activity,
    transport: T,
    gpu_waiter: GpuWaiter,
    /// False only if a submission has nothing to do, so that it need not take the lock.
    needs_release: AtomicBool,
    scan_cost: AtomicUsize,
    is_timer_stopped: AtomicBool,
    /// Wakes the pager thread, once that has been started.
    pager_event: OnceLock<GuardedFd>,
}

impl<T: Transport> PageCache<T> {
    pub fn new(transport: T) -> Self {
        let inbox = Arc::<Inbox>::default();
        Self {
            state: Mutex::new(State::new(transport, inbox.clone())),
            inbox,
            activity: Activity::default(),
            transport,
            gpu_waiter: GpuWaiter::default(),
            needs_release: true.into(),
            scan_cost: 0.into(),
            is_timer_stopped: true.into(),
            pager_event: OnceLock::new(),
        }
    }

    /// Starts the pager thread. Call it once, before adding a region. Without `userfault`, all regions are compared.
    pub fn start(&'static self, userfault: Option<Userfault>) -> io::Result<()> {
        let page_table = userfault.map(PageTable::new).transpose()?;
        let userfault = page_table.as_ref().map(|table| table.userfault.clone());
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let event = self.pager_event.get_or_init(|| GuardedFd::new(event.into()));
        outboard_link::spawn_thread("outboard-pager", move || {
            let Err(error) = self.run_pager(userfault.as_deref(), event);
            log::error!("host memory can no longer be kept coherent, because its descriptor was closed: {error}");
            self.state.lock().revoke_paged_regions();
        })?;
        page_table.into_iter().for_each(|table| self.state.lock().enable_paging(table));
        Ok(())
    }

    /// Runs `operation` under the lock, and then publishes what the lock-free paths read.
    fn with_state<R>(&self, operation: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut state = self.state.lock();
        // A thread that `operation` wakes may write and submit before it returns.
        self.needs_release.store(true, SeqCst);
        let result = operation(&mut state);
        self.scan_cost.store(state.scan_cost(), Relaxed);
        self.needs_release.store(state.needs_release(), SeqCst);
        if state.needs_timer() && self.is_timer_stopped.swap(false, SeqCst) {
            self.pager_event.get().inspect(|event| _ = nix::unistd::write(event, &1u64.to_ne_bytes()));
        }
        // Otherwise the pager could take the lock again and again while a program's thread waits for it.
        MutexGuard::unlock_fair(state);
        result
    }

    /// Starts keeping `region` coherent.
    ///
    /// # Safety
    /// The region is as its kind describes, overlaps no other, and is mapped on both sides until it is removed.
    pub unsafe fn add_region(&self, region: &Region, contents: Contents) -> Result<(), Error> {
        self.with_state(|state| state.add_region(region, contents))
    }

    /// Like [`Self::add_region`], for pinned memory whose pages the client has shared with the worker until now. The
    /// program may be using it.
    ///
    /// # Safety
    /// See [`Self::add_region`]. The region's mapping in the client is replaced.
    pub unsafe fn unshare_region(&self, region: &Region) -> Result<(), Error> {
        self.with_state(|state| state.unshare_region(region))
    }

    /// Removes the regions that lie in the worker's `range`.
    pub fn remove_regions(&self, range: Range<usize>, contents: Contents) -> Result<(), Error> {
        self.with_state(|state| state.remove_regions(range, contents))
    }

    /// Queues a message from [`crate::HomeMemory::take_messages`]. It never blocks.
    pub fn receive_update(&self, message: &[u8]) {
        self.inbox.push(message);
    }

    /// The cost of the comparison in each [`Self::release`], in bytes.
    #[inline]
    pub fn scan_cost(&self) -> usize {
        self.scan_cost.load(Relaxed)
    }

    /// Whether no work of this process is queued or running.
    pub fn is_idle(&self) -> bool {
        self.state.lock().is_idle
    }

    /// Precedes each request that gives the GPU work. [`Self::release`], the request and [`Self::finish_submission`]
    /// must follow, in that order.
    #[inline]
    pub fn start_submission(&self) -> Checkpoint {
        self.activity.start_submission()
    }

    /// Makes the CPU's writes visible to work that is submitted afterwards.
    #[inline]
    pub fn release(&self) -> Result<(), Error> {
        if self.needs_release.load(SeqCst) { self.with_state(State::release) } else { Ok(()) }
    }

    #[inline]
    pub fn finish_submission(&self, scope: Scope) {
        self.activity.finish_submission(scope);
    }

    /// Makes the CPU's writes visible to work that has already been submitted.
    pub fn flush(&self) -> Result<(), Error> {
        if self.scan_cost() == 0 {
            return Ok(());
        }
        self.with_state(|state| if state.is_idle { Ok(()) } else { state.write_back(&[]).map(drop) })
    }

    /// Precedes a request that only waits for the GPU.
    pub fn take_checkpoint(&self) -> Checkpoint {
        self.activity.take_checkpoint()
    }

    /// Makes the writes of completed work visible to the CPU. It follows the worker's scan for a synchronization. With
    /// `completed`, all work in that scope which preceded the checkpoint has finished.
    pub fn acquire(&self, completed: Option<(Checkpoint, Scope)>) -> Result<(), Error> {
        let is_covered = |(checkpoint, scope)| self.activity.is_covered(checkpoint, scope);
        // Without any region, threads that wait for their own streams need not contend for the lock.
        if self.pager_event.get().is_none() && !completed.is_some_and(is_covered) {
            return Ok(());
        }
        self.with_state(|state| {
            state.apply_updates()?;
            state.blocks.round += u64::from(!state.is_idle);
            // A submission that starts after this check finds `needs_release` set, and waits for the lock.
            if state.shared_starts.is_empty() && completed.is_some_and(is_covered) {
                self.activity.reset();
                state.is_idle = true;
            }
            Ok(())
        })
    }

    /// Makes all pinned and registered memory resident until the guard is dropped, because a forked child inherits the
    /// pages but not the pager. The child must leak the guard.
    pub fn prepare_fork(&self) -> ForkGuard<'_, T> {
        let mut guard = ForkGuard { state: self.state.lock(), fetched_starts: Vec::new() };
        self.needs_release.store(true, SeqCst);
        for region in
            guard.state.blocks.list_regions(0..usize::MAX).iter().filter(|region| region.kind != MemoryKind::Managed)
        {
            // After a disconnect, which has been logged, the contents are lost to both processes.
            let starts = guard.state.fetch_absent(region).unwrap_or_default();
            guard.fetched_starts.extend(starts);
        }
        guard
    }

    fn run_pager(
        &'static self,
        userfault: Option<&Userfault>,
        event: &GuardedFd,
    ) -> nix::Result<std::convert::Infallible> {
        let descriptors = [Some(event.as_fd()), userfault.map(AsFd::as_fd)].into_iter().flatten();
        let mut descriptors: Vec<_> =
            descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)).collect();
        let (mut timer, mut has_read_ahead) = (Timer::default(), false);
        loop {
            let deadline = if has_read_ahead { Some(Instant::now()) } else { timer.deadline };
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
            match ppoll(&mut descriptors, timeout, None) {
                Ok(_) | Err(nix::Error::EINTR) => {}
                Err(errno) => return Err(errno),
            }
            if descriptors[0].any() == Some(true) {
                nix::unistd::read(event, &mut [0; 8])?;
                timer = Timer { deadline: Some(Instant::now()), ..Timer::default() };
            }
            if let Some(userfault) = userfault.filter(|_| descriptors[1].any() == Some(true))
                && let Some(fault) = userfault.read_fault()?
            {
                has_read_ahead = self.with_state(|state| {
                    let is_atomic = |_: &usize| atomics::is_at_atomic_instruction(fault.thread_id);
                    let block = state.find_concurrent_write(&fault).filter(is_atomic);
                    if block.is_none_or(|start| self.defer_atomic_fault(fault, start).is_err()) {
                        state.handle_fault(fault);
                    }
                    state.has_read_ahead()
                });
                timer.backoff = PollBackoff::default();
            } else if has_read_ahead {
                // After a failure, the fault for the same memory reports it.
                has_read_ahead = self.with_state(|state| state.read_ahead().is_ok() && state.has_read_ahead());
            }
            if timer.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.run_timer(&mut timer);
            }
        }
    }

    /// Resolves `fault`, in the block at `start`, after the submitted work. That work may need the pager meanwhile.
    fn defer_atomic_fault(&'static self, fault: Fault, start: usize) -> io::Result<()> {
        let resolve = move || {
            self.gpu_waiter.wait(move || self.transport.wait_for_gpu(start));
            self.with_state(|state| {
                // After a failure, the fault reports it.
                let _ = state.apply_updates();
                state.atomic_starts.insert(start);
                state.handle_fault(fault);
            });
        };
        outboard_link::spawn_thread("outboard-atomic", resolve).map(drop)
    }

    fn run_timer(&self, timer: &mut Timer) {
        let submission_count = self.activity.submission_count();
        if std::mem::replace(&mut timer.submission_count, submission_count) != submission_count {
            timer.last_submission = Some(Instant::now());
        }
        let is_recently_used = timer.last_submission.is_some_and(|instant| instant.elapsed() < TIMER_IDLE_TIMEOUT);
        self.with_state(|state| {
            let interval = timer.backoff.run(|| state.needs_timer() && state.tick().unwrap_or(false));
            timer.deadline = (state.needs_timer() || is_recently_used).then(|| Instant::now() + interval);
            self.is_timer_stopped.store(timer.deadline.is_none(), SeqCst);
        });
    }
}

#[derive(Default)]
struct Timer {
    deadline: Option<Instant>,
    backoff: PollBackoff,
    submission_count: u64,
    last_submission: Option<Instant>,
}

/// See [`PageCache::prepare_fork`].
pub struct ForkGuard<'a, T: Transport> {
    state: MutexGuard<'a, State<T>>,
    fetched_starts: Vec<usize>,
}

impl<T: Transport> Drop for ForkGuard<'_, T> {
    fn drop(&mut self) {
        if !self.state.is_idle {
            // The worker does not watch these blocks. A failure has ended the connection.
            let _ = self.state.write_back(&self.fetched_starts);
        }
    }
}
