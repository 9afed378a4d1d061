//! Reliable connected (RC) queue pairs.

use std::{ops::Range, ptr, sync::Arc};

use ibverbs_sys::{ibv_qp_attr_mask as Mask, ibv_qp_state::*, ibv_qp_type::IBV_QPT_RC, ibv_wr_opcode::*, *};

use crate::{
    completion_queue::CompletionQueue,
    device::{Device, MemoryRegion},
    error::Error,
    handle::Handle,
};

/// Every adapter supports this many, so the two ends need not negotiate it.
const MAX_OUTSTANDING_READS: u8 = 4;
const MAX_RETRANSMISSIONS: u8 = 7;
/// The encoding of a 0.64 ms delay after a "receiver not ready" (RNR) response.
const RNR_DELAY_CODE: u8 = 12;
/// The encoding of unlimited RNR retries. The peer's program may be stopped in a debugger.
const RNR_RETRY_UNLIMITED: u8 = 7;

/// The path from a local port to the peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub port: u8,
    pub partition_index: u16,
    /// An `ibv_mtu` value.
    pub mtu: u32,
    pub peer_lid: u16,
    /// The index of the local GID, and the peer's GID, if packets have a global route header.
    pub global_route: Option<(u8, [u8; 16])>,
    /// The DSCP and ECN bits of a packet with a global route header.
    pub traffic_class: u8,
    pub service_level: u8,
    /// A packet is retransmitted after 4.096 µs × 2 to this power, at most `MAX_RETRANSMISSIONS` times.
    pub ack_timeout_exponent: u8,
}

impl Path {
    fn to_address(self) -> ibv_ah_attr {
        let Self { peer_lid: dlid, service_level: sl, port: port_num, traffic_class, .. } = self;
        let mut address = ibv_ah_attr { dlid, sl, port_num, ..Default::default() };
        if let Some((sgid_index, raw)) = self.global_route {
            address.is_global = 1;
            address.grh =
                ibv_global_route { dgid: ibv_gid { raw }, sgid_index, hop_limit: 64, traffic_class, flow_label: 0 };
        }
        address
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    Read,
    Write,
    /// A write that also completes one of the peer's receive requests, with this immediate value.
    WriteWithImmediate(u32),
}

pub struct WorkRequest<'a> {
    pub operation: Operation,
    /// The region that contains `local_range`. Only an inline write needs none.
    pub region: Option<&'a MemoryRegion>,
    pub local_range: Range<usize>,
    pub remote_address: usize,
    pub remote_key: u32,
    /// Requests a completion with this ID, which implies that all earlier requests have completed too.
    pub completion_id: Option<u64>,
}

/// One end of a reliable connection.
pub struct QueuePair {
    handle: Handle<ibv_qp>,
    max_inline_bytes: usize,
    pub send_completions: Arc<CompletionQueue>,
    pub receive_completions: Arc<CompletionQueue>,
}

impl QueuePair {
    pub fn new(
        send_completions: Arc<CompletionQueue>,
        send_queue_depth: u16,
        receive_completions: Arc<CompletionQueue>,
        receive_queue_depth: u16,
    ) -> Result<Self, Error> {
        let device = send_completions.device();
        let create = |max_inline_data| {
            let (max_send_wr, max_recv_wr) = (send_queue_depth.into(), receive_queue_depth.into());
            let mut attributes = ibv_qp_init_attr {
                send_cq: send_completions.handle.0,
                recv_cq: receive_completions.handle.0,
                cap: ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the pointer refers to a local variable, and both completion queues are alive.
            let queue_pair = unsafe { ibv_create_qp(device.protection_domain.0, &mut attributes) };
            Ok((device.check_pointer("ibv_create_qp", queue_pair)?, max_inline_data as usize))
        };
        // The inline limit cannot be queried. On mlx5, 220 bytes and a write's headers fill 256 bytes.
        let (handle, max_inline_bytes) = create(220).or_else(|_: Error| create(64)).or_else(|_| create(0))?;
        Ok(Self { handle, max_inline_bytes, send_completions, receive_completions })
    }

    fn device(&self) -> &Device {
        self.send_completions.device()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.handle.0).qp_num }
    }

    /// Sets the state and the attributes in `mask`.
    fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> Result<(), Error> {
        let device = self.device();
        device.check_open("ibv_modify_qp")?;
        let mask = (Mask::IBV_QP_STATE | mask).0.cast_signed();
        // SAFETY: the pointer refers to a local variable.
        let status = unsafe { ibv_modify_qp(self.handle.0, &mut attributes, mask) };
        device.check_status("ibv_modify_qp", status)
    }

    /// Moves to the INIT state on the port of `path`. Receive requests can be posted from then on.
    pub fn bind_to_port(&self, path: &Path, allows_remote_access: bool) -> Result<(), Error> {
        let remote_access = ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: path.partition_index,
            port_num: path.port,
            qp_access_flags: if allows_remote_access { remote_access.0 } else { 0 },
            ..Default::default()
        };
        self.modify(attributes, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS)
    }

    /// Connects to queue pair `peer_number`. `local_psn` and `peer_psn` are the 24-bit initial packet sequence numbers.
    pub fn connect(&self, path: &Path, peer_number: u32, local_psn: u32, peer_psn: u32) -> Result<(), Error> {
        let ready_to_receive = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: path.to_address(),
            path_mtu: path.mtu,
            dest_qp_num: peer_number,
            rq_psn: peer_psn,
            max_dest_rd_atomic: MAX_OUTSTANDING_READS,
            min_rnr_timer: RNR_DELAY_CODE,
            ..Default::default()
        };
        let peer_mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        self.modify(ready_to_receive, peer_mask | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER)?;
        let ready_to_send = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: local_psn,
            timeout: path.ack_timeout_exponent,
            retry_cnt: MAX_RETRANSMISSIONS,
            rnr_retry: RNR_RETRY_UNLIMITED,
            max_rd_atomic: MAX_OUTSTANDING_READS,
            ..Default::default()
        };
        let retry_mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(ready_to_send, retry_mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves to the error state, which flushes outstanding requests so that the adapter stops accessing their memory.
    pub fn abort(&self) {
        // This fails only if the adapter has been removed or its descriptor has been closed.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, Mask(0));
    }

    #[inline]
    pub fn can_inline(&self, len: usize) -> bool {
        len <= self.max_inline_bytes
    }

    /// Posts one work request. A short write is sent inline, which saves the adapter a DMA read.
    ///
    /// # Safety
    /// The local range is in the region, or is readable if there is none. The adapter may access it until this request
    /// or a later one has completed.
    #[inline]
    pub unsafe fn post_send(&self, request: WorkRequest) -> Result<(), Error> {
        let (device, len) = (self.device(), request.local_range.len());
        let length = u32::try_from(len).map_err(|_| device.make_error("ibv_post_send", libc::EMSGSIZE))?;
        let (opcode, immediate) = match request.operation {
            Operation::Read => (IBV_WR_RDMA_READ, 0),
            Operation::Write => (IBV_WR_RDMA_WRITE, 0),
            Operation::WriteWithImmediate(value) => (IBV_WR_RDMA_WRITE_WITH_IMM, value),
        };
        let inline_flag =
            if opcode != IBV_WR_RDMA_READ && self.can_inline(len) { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let lkey = request.region.map_or(0, |region| region.as_raw().lkey);
        let mut buffer = ibv_sge { addr: request.local_range.start as u64, length, lkey };
        let mut raw_request = ibv_send_wr {
            wr_id: request.completion_id.unwrap_or(0),
            sg_list: &mut buffer,
            num_sge: 1,
            opcode,
            send_flags: inline_flag | request.completion_id.map_or(0, |_| ibv_send_flags::IBV_SEND_SIGNALED.0),
            ..Default::default()
        };
        raw_request.__bindgen_anon_1.imm_data = immediate.to_be();
        raw_request.wr.rdma.remote_addr = request.remote_address as u64;
        raw_request.wr.rdma.rkey = request.remote_key;
        let post_send = device.context().ops.post_send;
        // SAFETY: the request is read before the call returns, and the caller guarantees the memory.
        let status = post_send.map(|post| unsafe { post(self.handle.0, &mut raw_request, &mut ptr::null_mut()) });
        device.check_status("ibv_post_send", status.unwrap_or(libc::EOPNOTSUPP))
    }

    /// Posts `COUNT` receive requests. They have no buffers, so they serve only [`Operation::WriteWithImmediate`].
    pub fn post_receives<const COUNT: usize>(&self) -> Result<(), Error> {
        let device = self.device();
        let mut requests = [ibv_recv_wr::default(); COUNT];
        let first = requests.as_mut_ptr();
        // SAFETY: the linked list stays inside the array, and is read before the call returns.
        let status = device.context().ops.post_recv.map(|post_recv| unsafe {
            (1..COUNT).for_each(|index| (*first.add(index - 1)).next = first.add(index));
            post_recv(self.handle.0, first, &mut ptr::null_mut())
        });
        device.check_status("ibv_post_recv", status.unwrap_or(libc::EOPNOTSUPP))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.send_completions.is_intact() {
            // SAFETY: `self` owns the queue pair.
            unsafe { ibv_destroy_qp(self.handle.0) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_has_traffic_class_and_service_level() {
        let path = Path {
            port: 1,
            partition_index: 0,
            mtu: IBV_MTU_4096,
            peer_lid: 7,
            global_route: Some((3, [9; 16])),
            traffic_class: 106,
            service_level: 3,
            ack_timeout_exponent: 16,
        };
        let address = path.to_address();
        assert_eq!((address.is_global, address.grh.sgid_index, address.grh.traffic_class, address.sl), (1, 3, 106, 3));
    }
}
