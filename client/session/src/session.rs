//! One connection to a worker, shared by all threads of the program.
//!
//! A thread that waits for a reply reads the link itself, and puts other threads' replies in their mailboxes. The
//! background reader thread reads only while a thread has stopped spinning or a notice is expected, so a typical reply
//! needs no wake-up.

use std::{
    collections::VecDeque,
    fmt::Display,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU32, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use outboard_calls::{
    Call, Frame, Status,
    wire::{WorkerMessage, flag, notice},
};
use outboard_link::{
    BulkTransfers, FlushMode, Link, LinkError, LinkKind, LinkWaiter, MessageBuffer, MessageReceiver, MessageSender,
    SpinWait, fork, new_message_buffer, spawn_thread,
};
use parking_lot::{Condvar, Mutex, RwLock};
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use crate::statistics::CallStats;

/// How long a caller spins before it blocks. NVIDIA's driver spins indefinitely. After this long, a wake-up adds less
/// than 1% to the wait.
const REPLY_SPIN_TIMEOUT: Duration = Duration::from_millis(20);

/// Receives the worker's messages that are not replies, and events of the session.
pub trait SessionListener: Sync {
    /// Runs on the thread that is reading the link, before any later reply is delivered.
    fn on_notice(&self, notice: &WorkerMessage, payload: &[u8]);

    /// Runs on the reader thread. Returns the delay until the next call, or `None` to wait for [`Session::wake_reader`].
    fn on_tick(&self) -> Option<Duration>;

    /// Runs on the reader thread after the connection has ended permanently.
    fn on_disconnect(&self);
}

pub struct Reply {
    pub status: Status,
    /// Set if the server does not implement the call.
    pub is_unsupported: bool,
    pub results: Vec<u8>,
}

/// A caller's replies.
///
/// This is not a channel, because programs make CUDA calls from pthread key destructors. Channels block through
/// `std::thread::current()`, which panics there, whereas `parking_lot` does not need it.
#[derive(Default)]
struct Mailbox {
    replies: Mutex<VecDeque<Reply>>,
    /// A copy of `replies.len()`, for spinning without the lock.
    reply_count: AtomicUsize,
    reply_arrived: Condvar,
}

struct ReceiveState {
    receiver: Box<dyn MessageReceiver>,
    message: MessageBuffer,
}

pub struct Session {
    pub kind: LinkKind,
    pub bulk: Arc<BulkTransfers>,
    server: String,
    sender: Arc<dyn MessageSender>,
    receive_state: Mutex<ReceiveState>,
    waiter: Arc<LinkWaiter>,
    listener: Option<&'static dyn SessionListener>,
    stats: &'static CallStats,
    /// Keyed by [`Caller::id`].
    mailboxes: RwLock<FxHashMap<u32, Arc<Mailbox>>>,
    next_caller_id: AtomicU32,
    reader_guard_count: AtomicUsize,
    /// Set while the reader thread waits without a timeout.
    is_reader_parked: AtomicBool,
    /// Set while a message does not wake the reader thread.
    reader_ignores_messages: AtomicBool,
    is_disconnected: AtomicBool,
    fork_generation: u32,
}

impl Session {
    /// Starts the reader thread for `link`. The session is never freed.
    pub(crate) fn start(
        link: Link,
        bulk: Arc<BulkTransfers>,
        server: String,
        listener: Option<&'static dyn SessionListener>,
        stats: &'static CallStats,
    ) -> Result<&'static Self, Status> {
        let session = &*Box::leak(Box::new(Self {
            kind: link.kind,
            bulk,
            server,
            sender: link.sender,
            receive_state: Mutex::new(ReceiveState { receiver: link.receiver, message: new_message_buffer() }),
            waiter: link.waiter,
            listener,
            stats,
            mailboxes: RwLock::default(),
            next_caller_id: 1.into(),
            reader_guard_count: 0.into(),
            is_reader_parked: false.into(),
            reader_ignores_messages: false.into(),
            is_disconnected: false.into(),
            fork_generation: fork::generation(),
        }));
        spawn_thread("outboard", || session.run_reader_thread()).map_err(|error| session.mark_disconnected(error))?;
        Ok(session)
    }

    /// Whether this process is a forked child of the one that connected. A child cannot use the session.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
    }

    pub fn new_caller(&'static self) -> Caller {
        let (id, mailbox) = (self.next_caller_id.fetch_add(1, Relaxed), Arc::new(Mailbox::default()));
        self.mailboxes.write().insert(id, mailbox.clone());
        Caller { id, session: self, mailbox }
    }

    #[inline]
    pub fn send(&self, frame: &mut Frame, flush_mode: FlushMode) -> Result<(), Status> {
        self.check_connected()?;
        frame.send(&*self.sender, flush_mode).map_err(|error| self.mark_disconnected(error))
    }

    /// Sends a request that belongs to no thread or context, and waits for its reply.
    pub fn send_and_wait(&'static self, frame: &mut Frame) -> Result<Reply, Status> {
        self.send_with_flags_and_wait(frame, flag::UNORDERED)
    }

    /// Like [`Self::send_and_wait`], with `flags` in place of [`flag::UNORDERED`].
    pub fn send_with_flags_and_wait(&'static self, frame: &mut Frame, flags: u16) -> Result<Reply, Status> {
        let caller = self.new_caller();
        frame.header.thread = caller.id;
        frame.header.flags |= flag::REPLY | flags;
        self.send(frame, FlushMode::Immediate)?;
        caller.wait_for_reply(frame.header.call)
    }

    /// Encodes `call`, sends it with [`Self::send_and_wait`], and writes its results to the output arguments.
    ///
    /// # Safety
    /// Each pointer argument meets the requirements in the call's documentation.
    pub unsafe fn call(&'static self, call: impl Call) -> Result<(), Status> {
        let mut frame = Frame::default();
        // SAFETY: guaranteed by the caller.
        unsafe { frame.start(call) }?;
        let reply = self.send_and_wait(&mut frame)?;
        frame.unpack(reply.status, &reply.results)
    }

    #[inline]
    pub fn check_connected(&self) -> Result<(), Status> {
        if self.is_disconnected.load(Relaxed) { Err(Status::DEVICE_UNAVAILABLE) } else { Ok(()) }
    }

    /// Ends the connection and logs `cause`, once. Returns the status that every later call gets.
    #[cold]
    pub fn mark_disconnected(&self, cause: impl Display) -> Status {
        if !self.is_disconnected.swap(true, SeqCst) {
            let cause = self.waiter.close_reason().map_or_else(|| cause.to_string(), String::from);
            log::error!(
                "lost the GPU on {}: {cause}; read gpu-serverd's log there, and restart this program",
                self.server
            );
            self.waiter.shutdown();
            for mailbox in self.mailboxes.read().values() {
                let _replies = mailbox.replies.lock();
                mailbox.reply_arrived.notify_all();
            }
        }
        Status::DEVICE_UNAVAILABLE
    }

    /// Makes the reader thread deliver messages as they arrive, until the guard is dropped.
    pub fn keep_reader_active(&'static self) -> ReaderGuard {
        self.reader_guard_count.fetch_add(1, SeqCst);
        if self.reader_ignores_messages.swap(false, SeqCst) {
            self.waiter.interrupt();
        }
        ReaderGuard(self)
    }

    /// Makes the reader thread call [`SessionListener::on_tick`] again, if the last call returned `None`.
    pub fn wake_reader(&self) {
        if self.is_reader_parked.swap(false, SeqCst) {
            self.waiter.interrupt();
        }
    }

    /// Delivers the available messages, unless another thread is doing so. For a thread that spins for a notice.
    pub fn poll(&self) {
        self.try_deliver_messages();
    }

    /// Returns whether this call delivered a message.
    #[inline]
    fn try_deliver_messages(&self) -> bool {
        self.receive_state.try_lock().is_some_and(|mut state| self.deliver_messages(&mut state))
    }

    /// Delivers all available messages, and returns whether there were any.
    fn deliver_messages(&self, ReceiveState { receiver, message }: &mut ReceiveState) -> bool {
        let mut has_delivered = false;
        loop {
            let result = receiver.receive(message);
            match result.and_then(|has_message| has_message.then(|| self.dispatch_message(message)).transpose()) {
                Ok(Some(())) => has_delivered = true,
                Ok(None) => return has_delivered,
                Err(error) => {
                    let _ = self.mark_disconnected(error);
                    return has_delivered;
                }
            }
        }
    }

    fn dispatch_message(&self, message: &[u8]) -> Result<(), LinkError> {
        let (header, payload) =
            WorkerMessage::read_from_prefix(message).map_err(|_| LinkError::Malformed("a message with no header"))?;
        if header.kind != notice::REPLY {
            self.listener.inspect(|listener| listener.on_notice(&header, payload));
        } else if let Some(mailbox) = self.mailboxes.read().get(&u32::try_from(header.subject).unwrap_or(0)) {
            let is_unsupported = header.detail == notice::UNIMPLEMENTED;
            let reply = Reply { status: header.status, is_unsupported, results: payload.into() };
            let mut replies = mailbox.replies.lock();
            replies.push_back(reply);
            mailbox.reply_count.fetch_add(1, Release);
            drop(replies);
            mailbox.reply_arrived.notify_one();
        }
        Ok(())
    }

    fn run_reader_thread(&self) {
        while self.check_connected().is_ok() {
            // Set the flags before reading any state, so that a thread that changes the state afterwards interrupts.
            self.is_reader_parked.store(true, SeqCst);
            self.reader_ignores_messages.store(true, SeqCst);
            self.deliver_messages(&mut self.receive_state.lock());
            let timeout = self.listener.and_then(|listener| listener.on_tick());
            if timeout.is_some() {
                self.is_reader_parked.store(false, SeqCst);
            }
            if self.reader_guard_count.load(SeqCst) > 0 {
                self.reader_ignores_messages.store(false, SeqCst);
                self.waiter.wait_for_message(timeout);
            } else {
                self.waiter.wait_for_interrupt(timeout);
            }
            if let Err(error) = self.waiter.check_connected(Some(Duration::ZERO)) {
                self.deliver_messages(&mut self.receive_state.lock());
                let _ = self.mark_disconnected(error);
            }
        }
        self.listener.inspect(|listener| listener.on_disconnect());
    }
}

/// See [`Session::keep_reader_active`].
pub struct ReaderGuard(&'static Session);

impl Drop for ReaderGuard {
    fn drop(&mut self) {
        self.0.reader_guard_count.fetch_sub(1, SeqCst);
    }
}

/// One thread's mailbox in a session. Replies arrive in the order of the requests.
pub struct Caller {
    pub id: u32,
    session: &'static Session,
    mailbox: Arc<Mailbox>,
}

impl Caller {
    /// Waits for the next reply. The statistics attribute the wait to `call_id`.
    pub fn wait_for_reply(&self, call_id: u16) -> Result<Reply, Status> {
        let stats = self.session.stats;
        let start = stats.is_enabled().then(Instant::now);
        let reply = self.receive_reply();
        start.inspect(|start| stats.record_reply(call_id, start.elapsed()));
        reply
    }

    fn receive_reply(&self) -> Result<Reply, Status> {
        let (session, mailbox) = (self.session, &self.mailbox);
        let mut spin = SpinWait::new(REPLY_SPIN_TIMEOUT);
        let mut reader_guard = None;
        while mailbox.reply_count.load(Acquire) == 0 && reader_guard.is_none() {
            session.check_connected()?;
            if !session.try_deliver_messages() && !spin.spin_once() {
                reader_guard = Some(session.keep_reader_active());
                // The reader thread cannot be woken if the program has closed the link's descriptors.
                if let Some(reason) = session.waiter.close_reason() {
                    let _ = session.mark_disconnected(reason);
                }
            }
        }
        let mut replies = mailbox.replies.lock();
        loop {
            if let Some(reply) = replies.pop_front() {
                mailbox.reply_count.fetch_sub(1, Relaxed);
                return Ok(reply);
            }
            session.check_connected()?;
            mailbox.reply_arrived.wait(&mut replies);
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if !self.session.is_inherited() {
            self.session.mailboxes.write().remove(&self.id);
        }
    }
}
