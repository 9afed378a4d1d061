//! Converts work requests to packets.

use std::{ffi::c_int, ptr, sync::atomic::Ordering::Relaxed};

use ibverbs_sys::{ibv_wc_status::*, *};

use super::state::QueuePair;
use crate::{
    packet::{Packet, PacketKind},
    work_completion::create_completion,
};

impl QueuePair {
    /// Implements `ibv_post_send` for one request with one buffer.
    ///
    /// # Safety
    /// The buffer of an inline request is readable. Any other buffer is checked against its key.
    pub unsafe fn post_send(&self, request: &ibv_send_wr, buffer: &ibv_sge) -> c_int {
        let (len, is_read) = (buffer.length as usize, request.opcode == ibv_wr_opcode::IBV_WR_RDMA_READ);
        let to_address = |value| usize::try_from(value).unwrap_or(0);
        let address = to_address(buffer.addr);
        let is_inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0;
        let (arrival_time, completion_time) = self.adapter.schedule_request(is_read, len);
        let serial = self.send_state.last_posted_serial.fetch_add(1, Relaxed) + 1;
        if self.has_failed.load(Relaxed) {
            let completion = create_completion(0, IBV_WC_WR_FLUSH_ERR, 0);
            self.push_completion(&self.send_completions, 0, completion, Some(serial));
            return 0;
        }
        if serial - self.send_state.last_retired_serial.load(Relaxed) > self.limits.max_send_wr.into() {
            return libc::ENOMEM;
        }
        if is_inline && (is_read || buffer.length > self.limits.max_inline_data) {
            return libc::EINVAL;
        }
        let access = if is_read { ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 } else { 0 };
        if self.adapter.has_outage() {
            self.mark_failed(IBV_WC_RETRY_EXC_ERR);
            return 0;
        }
        if !is_inline && self.adapter.regions.with_access(buffer.lkey, address, len, access, || ()).is_none() {
            self.mark_failed(IBV_WC_LOC_PROT_ERR);
            return 0;
        }
        let write = Packet {
            address: to_address(request.wr.rdma.remote_addr),
            key: request.wr.rdma.rkey,
            request_id: request.wr_id,
            serial,
            completion_time: if request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 == 0 {
                0
            } else {
                completion_time
            },
            len: buffer.length,
            ..Packet::default()
        };
        let packet = match request.opcode {
            ibv_wr_opcode::IBV_WR_RDMA_READ => {
                Packet { kind: PacketKind::ReadRequest, detail: buffer.addr, value: buffer.lkey, ..write }
            }
            ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM => Packet {
                kind: PacketKind::WriteWithImmediate,
                detail: arrival_time,
                value: request.__bindgen_anon_1.imm_data,
                ..write
            },
            _ => write,
        };
        let must_wake_peer = packet.kind != PacketKind::WriteWithImmediate;
        if is_read {
            self.transmit(packet, ptr::null(), must_wake_peer);
        } else {
            packet.for_each_fragment(PacketKind::Write, |fragment, offset| {
                self.transmit(fragment, (address + offset) as _, must_wake_peer)
            });
        }
        0
    }
}
