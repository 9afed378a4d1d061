//! A queue pair's state, and the operations that its requester and responder share.

use std::{
    ffi::c_int,
    io, ptr,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread,
};

use crossbeam_utils::CachePadded;
use ibverbs_sys::{ibv_wc_status::*, *};
use parking_lot::Mutex;

use crate::{
    adapter::Adapter,
    clock::{MILLISECOND, read_clock},
    completion_queue::{CompletionQueue, PendingCompletion},
    packet::{Packet, PacketKind},
    packet_ring::PacketRing,
    work_completion::create_completion,
};

#[derive(Default)]
pub(super) struct SendState {
    /// The last known read position of the outgoing ring. The lock also serializes writers.
    cached_read_position: Mutex<usize>,
    pub last_posted_serial: AtomicU64,
    pub last_retired_serial: AtomicU64,
}

pub struct QueuePair {
    pub(super) adapter: Arc<Adapter>,
    pub(super) limits: ibv_qp_cap,
    pub(super) send_completions: Arc<CompletionQueue>,
    pub(super) receive_completions: Arc<CompletionQueue>,
    pub(super) incoming: PacketRing,
    pub(super) outgoing: OnceLock<PacketRing>,
    pub(super) access_flags: AtomicU32,
    pub(super) has_failed: AtomicBool,
    pub(super) is_closing: AtomicBool,
    /// Held while reading `incoming`.
    pub(super) reader_lock: Mutex<()>,
    pub(super) posted_receive_count: AtomicUsize,
    /// Set by the first receive request. Such a queue pair transfers messages, and its owner polls for them.
    pub(super) is_polled: AtomicBool,
    /// Padded, because every packet writes it and the polling thread reads the other fields.
    pub(super) send_state: CachePadded<SendState>,
}

impl QueuePair {
    pub(super) fn new(
        adapter: &Arc<Adapter>,
        send_completions: &Arc<CompletionQueue>,
        receive_completions: &Arc<CompletionQueue>,
        limits: ibv_qp_cap,
    ) -> io::Result<Self> {
        Ok(Self {
            adapter: adapter.clone(),
            limits,
            send_completions: send_completions.clone(),
            receive_completions: receive_completions.clone(),
            incoming: PacketRing::create(adapter.model.get().copied().unwrap_or_default())?,
            outgoing: OnceLock::new(),
            access_flags: 0.into(),
            has_failed: false.into(),
            is_closing: false.into(),
            reader_lock: Mutex::new(()),
            posted_receive_count: 0.into(),
            is_polled: false.into(),
            send_state: CachePadded::default(),
        })
    }

    pub fn number(&self) -> u32 {
        self.incoming.queue_pair_number
    }

    /// Implements `ibv_modify_qp`.
    pub fn modify(&self, attributes: &ibv_qp_attr) -> c_int {
        match attributes.qp_state {
            ibv_qp_state::IBV_QPS_INIT => self.access_flags.store(attributes.qp_access_flags, Relaxed),
            ibv_qp_state::IBV_QPS_RTR => {
                let Ok(peer) = PacketRing::open(attributes.dest_qp_num) else { return libc::EHOSTUNREACH };
                self.adapter.model.get_or_init(|| peer.model());
                peer.unlink();
                self.outgoing.get_or_init(|| peer);
                // Tells the peer that it can unlink its ring.
                // SAFETY: the packet has no payload.
                unsafe { self.transmit(Packet { kind: PacketKind::Ack, ..Packet::default() }, ptr::null(), true) };
            }
            ibv_qp_state::IBV_QPS_ERR => {
                self.has_failed.store(true, SeqCst);
                // Waits for the packet that is being processed.
                drop(self.reader_lock.lock());
            }
            _ => {}
        }
        0
    }

    /// Implements `ibv_post_recv` for `count` requests.
    pub fn post_receives(&self, count: usize) -> c_int {
        self.is_polled.store(true, Relaxed);
        let total = self.posted_receive_count.fetch_add(count, Relaxed) + count;
        if total > self.limits.max_recv_wr as usize { libc::ENOMEM } else { 0 }
    }

    pub(super) fn push_completion(
        &self,
        queue: &CompletionQueue,
        due_time: u64,
        completion: ibv_wc,
        serial: Option<u64>,
    ) {
        if queue.push(PendingCompletion { due_time, completion, serial }) {
            self.incoming.wake();
        }
    }

    /// Moves to the error state, and reports `status` on the send queue.
    pub(super) fn mark_failed(&self, status: u32) {
        if !self.has_failed.swap(true, SeqCst) {
            for (queue, status) in [(&self.send_completions, status), (&self.receive_completions, IBV_WC_WR_FLUSH_ERR)]
            {
                self.push_completion(queue, 0, create_completion(0, status, 0), Some(0));
            }
        }
    }

    /// Sends `packet`. `must_wake_peer` is set for a packet that the peer's program does not poll for.
    ///
    /// # Safety
    /// `payload` is valid for the packet's length.
    pub(super) unsafe fn transmit(&self, packet: Packet, payload: *const u8, must_wake_peer: bool) {
        let Some(peer) = self.outgoing.get() else { return self.mark_failed(IBV_WC_RETRY_EXC_ERR) };
        let mut next_liveness_check = None;
        // After a packet has been dropped, no later packet may be sent, or its request could appear to complete.
        while !self.has_failed.load(Relaxed)
            && !peer.push(&mut self.send_state.cached_read_position.lock(), packet, payload)
        {
            peer.wake();
            thread::yield_now();
            if read_clock() > *next_liveness_check.get_or_insert_with(|| read_clock() + MILLISECOND) {
                next_liveness_check = None;
                if peer.has_owner_exited() {
                    self.mark_failed(IBV_WC_RETRY_EXC_ERR);
                }
            }
        }
        if must_wake_peer || peer.armed_count().load(SeqCst) > 0 {
            peer.wake();
        }
    }
}
