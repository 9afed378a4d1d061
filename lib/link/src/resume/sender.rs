//! The sending half of a network link. Callers write to a private ring, which the transport replicates to the peer.

use std::{
    io,
    sync::{Arc, OnceLock, Weak},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::slot::TransportSlot;
use crate::{
    error::LinkError,
    message::{FlushMode, MessageSender},
    os::{spin::SpinWait, thread::spawn_thread},
    ring::{Ring, RingReader, RingWriter},
    side::Side,
    transport::{ConnectionRings, TransportSender},
    waiter::LinkWaiter,
};

/// The minimum time between background flushes, which is about the driver's time for two launches. Each flush takes cache
/// lines from the posting thread, and an RDMA adapter is fast enough to flush every message separately.
const MIN_FLUSH_INTERVAL: Duration = Duration::from_micros(6);
/// How long a background flush waits for a blocking call, which often follows a launch and then shares its system call.
const FLUSH_DELAY: Duration = Duration::from_micros(1);

/// A transport's sender, and its position in the outgoing ring.
pub(super) struct ActiveSender {
    pub reader: RingReader,
    pub sender: Box<dyn TransportSender>,
}

impl ActiveSender {
    fn send_pending(&mut self) -> Result<(), LinkError> {
        self.reader.drain(self.sender.max_segment_len(), |segment| self.sender.send_segment(segment))
    }
}

pub(super) struct BufferedSender {
    writer: Mutex<RingWriter>,
    pub transport: TransportSlot<ActiveSender>,
    ring: Ring,
    /// Sends [`FlushMode::Deferred`] messages. A worker has no such thread, because it always follows a deferred
    /// message with an immediate one.
    flush_thread: OnceLock<Thread>,
}

impl BufferedSender {
    pub fn new(rings: &ConnectionRings, side: Side, waiter: &Arc<LinkWaiter>) -> io::Result<Arc<Self>> {
        let sender = Arc::new(Self {
            writer: Mutex::new(rings.outgoing.create_writer().with_acked_position(rings.acked_position.clone())),
            transport: TransportSlot::new(),
            ring: rings.outgoing.clone(),
            flush_thread: OnceLock::new(),
        });
        if side == Side::Client {
            let (weak_sender, ring, waiter) = (Arc::downgrade(&sender), sender.ring.clone(), waiter.clone());
            let handle = spawn_thread("outboard-send", move || run_flush_thread(&weak_sender, &ring, &waiter))?;
            sender.flush_thread.get_or_init(|| handle.thread().clone());
        }
        Ok(sender)
    }

    /// Sends the bytes that the peer missed. This needs its own thread, because it blocks until the peer reads.
    pub fn start_retransmission(self: &Arc<Self>, waiter: &Arc<LinkWaiter>) {
        let (sender, thread_waiter) = (self.clone(), waiter.clone());
        let retransmit = move || sender.flush().unwrap_or_else(|error| thread_waiter.shutdown_with_error(&error));
        if let Err(error) = spawn_thread("outboard-resend", retransmit) {
            waiter.shutdown_with_error(&error.into());
        }
    }

    fn flush(&self) -> Result<(), LinkError> {
        // The lock is held for about one system call: too short to block for, and longer than the mutex itself spins.
        let mut spin = SpinWait::new(Duration::from_micros(200));
        let state = loop {
            match self.transport.state.try_lock() {
                Some(state) => break state,
                None if self.ring.is_empty() => return Ok(()),
                None if spin.spin_once() => {}
                None => break self.transport.state.lock(),
            }
        };
        self.transport.run_with_retry(state, ActiveSender::send_pending)
    }

    #[cold]
    fn wait_for_space(&self, writer: &RingWriter) -> Result<(), LinkError> {
        self.transport.run_with_retry(self.transport.state.lock(), |active| {
            active.send_pending()?;
            if writer.is_waiting_for_ack() { active.sender.wait_for_ack() } else { Ok(()) }
        })
    }
}

impl MessageSender for BufferedSender {
    fn send(&self, head: &[u8], body: &[u8], flush_mode: FlushMode) -> Result<(), LinkError> {
        let mut writer = self.writer.lock();
        while !writer.write(head, body)? {
            self.wait_for_space(&writer)?;
        }
        drop(writer);
        if flush_mode == FlushMode::Immediate {
            return self.flush();
        }
        if let Some(thread) = self.flush_thread.get().filter(|_| self.ring.claim_wakeup()) {
            thread.unpark();
        }
        Ok(())
    }
}

impl Drop for BufferedSender {
    fn drop(&mut self) {
        self.flush_thread.get().inspect(|thread| thread.unpark());
    }
}

fn run_flush_thread(sender: &Weak<BufferedSender>, ring: &Ring, waiter: &LinkWaiter) {
    while let Some(sender) = sender.upgrade() {
        let mut spin = SpinWait::new(Duration::from_millis(5));
        while ring.is_empty() && spin.spin_once() {}
        if ring.is_empty() {
            drop(sender);
            ring.sleep_if_empty(thread::park);
            continue;
        }
        let flush_start = Instant::now() + FLUSH_DELAY;
        spin_until(flush_start);
        if ring.is_empty() {
            continue;
        }
        if let Err(error) = sender.flush() {
            return waiter.shutdown_with_error(&error);
        }
        spin_until(flush_start + (MIN_FLUSH_INTERVAL - FLUSH_DELAY));
    }
}

fn spin_until(deadline: Instant) {
    while Instant::now() < deadline {
        std::hint::spin_loop();
    }
}
