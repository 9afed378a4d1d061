//! Processes incoming packets, on the adapter thread or on a thread that polls a completion queue.

use std::{
    ptr,
    sync::{
        LazyLock,
        atomic::Ordering::{Relaxed, SeqCst},
    },
    thread,
    time::Duration,
};

use ibverbs_sys::{ibv_wc_status::*, *};
use outboard_link::SpinWait;

use super::state::QueuePair;
use crate::{
    clock::{MILLISECOND, read_clock},
    completion_queue::{CompletionQueue, CompletionSource},
    packet::{Packet, PacketKind},
    work_completion::create_completion,
};

/// A real adapter has no wake-up latency, so the adapter thread spins after each packet, longer if cores are plentiful.
static SPIN_TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
    let has_spare_cores = thread::available_parallelism().is_ok_and(|cores| cores.get() >= 8);
    Duration::from_micros(if has_spare_cores { 5000 } else { 50 })
});
const IDLE_TIMEOUT: u64 = 3_600_000 * MILLISECOND;

impl QueuePair {
    /// Processes the incoming packets, unless another thread is doing so. Returns whether this call processed any.
    fn process_packets(&self) -> bool {
        let Some(_reader_lock) = (!self.incoming.is_empty()).then(|| self.reader_lock.try_lock()).flatten() else {
            return false;
        };
        // SAFETY: the lock makes this thread the only reader, and a payload has the length in its header.
        while unsafe { self.incoming.pop(|packet, payload| self.handle_packet(packet, payload)) } {}
        true
    }

    /// # Safety
    /// `payload` is valid for the packet's length.
    unsafe fn handle_packet(&self, packet: Packet, payload: *const u8) {
        if packet.serial == 0 {
            // The peer has connected.
            return self.incoming.unlink();
        }
        if self.has_failed.load(SeqCst) {
            return;
        }
        let (Packet { address, key, .. }, len, regions) = (packet, packet.len as usize, &self.adapter.regions);
        let store_payload = |access| {
            regions
                .with_access(key, address, len, access, || (address as *mut u8).copy_from_nonoverlapping(payload, len))
        };
        let allows = |access| self.access_flags.load(Relaxed) & access != 0;
        let is_accepted = match packet.kind {
            PacketKind::Ack if packet.value != IBV_WC_SUCCESS => return self.mark_failed(packet.value),
            PacketKind::Ack => {
                let completion = create_completion(packet.request_id, IBV_WC_SUCCESS, 0);
                return self.push_completion(
                    &self.send_completions,
                    packet.completion_time,
                    completion,
                    Some(packet.serial),
                );
            }
            PacketKind::ReadResponse => {
                return store_payload(ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0)
                    .unwrap_or_else(|| self.mark_failed(IBV_WC_LOC_PROT_ERR));
            }
            PacketKind::Write | PacketKind::WriteWithImmediate => {
                allows(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0)
                    && store_payload(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0).is_some()
            }
            PacketKind::ReadRequest => {
                let destination = packet.detail.try_into().unwrap_or(0);
                let response =
                    Packet { kind: PacketKind::ReadResponse, address: destination, key: packet.value, ..packet };
                let send_fragment = |fragment, offset| self.transmit(fragment, (address + offset) as _, false);
                let respond = || response.for_each_fragment(PacketKind::ReadResponse, send_fragment);
                allows(ibv_access_flags::IBV_ACCESS_REMOTE_READ.0)
                    && regions
                        .with_access(key, address, len, ibv_access_flags::IBV_ACCESS_REMOTE_READ.0, respond)
                        .is_some()
            }
        };
        if !is_accepted || packet.completion_time != 0 {
            let value = if is_accepted { IBV_WC_SUCCESS } else { IBV_WC_REM_ACCESS_ERR };
            self.transmit(Packet { kind: PacketKind::Ack, len: 0, value, ..packet }, ptr::null(), false);
        }
        if !is_accepted {
            self.mark_failed(IBV_WC_WR_FLUSH_ERR);
        } else if packet.kind == PacketKind::WriteWithImmediate {
            let completion = create_completion(0, IBV_WC_SUCCESS, packet.value);
            self.push_completion(&self.receive_completions, packet.detail, completion, None);
        }
    }

    pub(super) fn run_adapter_thread(&self) {
        // SAFETY: this only removes the slack from this thread's timers.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1) };
        let mut spin = SpinWait::new(Duration::ZERO);
        // The first packet only announces the connection, and is no reason to spin.
        let mut is_first_packet = true;
        while !self.is_closing.load(SeqCst) {
            let is_bulk_target = !self.is_polled.load(Relaxed) && self.access_flags.load(Relaxed) != 0;
            if self.process_packets() && is_bulk_target && !std::mem::take(&mut is_first_packet) {
                spin = SpinWait::new(*SPIN_TIMEOUT);
            }
            if spin.spin_once() {
                continue;
            }
            self.incoming.sleep(|| {
                let queues = [&self.send_completions, &self.receive_completions];
                match queues.into_iter().filter_map(|queue| queue.signal_event_if_due(self)).min() {
                    _ if self.is_closing.load(SeqCst) => 0,
                    Some(due_time) => due_time.saturating_sub(read_clock()),
                    None => IDLE_TIMEOUT,
                }
            });
            thread::yield_now();
        }
    }
}

impl CompletionSource for QueuePair {
    fn on_poll(&self, queue: &CompletionQueue) {
        self.process_packets();
        // The caller waits for its messages to complete, and the peer's program may not be polling for them.
        let is_waiting_for_sends = self.is_polled.load(Relaxed) && ptr::eq(queue, &*self.send_completions);
        if let Some(peer) = self.outgoing.get().filter(|peer| is_waiting_for_sends && !peer.is_empty()) {
            peer.wake();
        }
    }

    fn retire(&self, serial: Option<u64>) {
        match serial {
            Some(serial) => self.send_state.last_retired_serial.store(serial, Relaxed),
            None => {
                assert!(self.posted_receive_count.fetch_sub(1, Relaxed) > 0, "a message arrived with no receive posted")
            }
        }
    }

    fn adjust_armed_count(&self, delta: i32) {
        self.incoming.armed_count().fetch_add(delta, SeqCst);
    }

    fn on_arm(&self, has_completions: bool) {
        if has_completions || !self.incoming.is_empty() {
            self.incoming.wake();
        }
    }
}
