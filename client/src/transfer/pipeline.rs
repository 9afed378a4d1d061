//! Moves a large pageable copy through a few pinned buffers in rotation, so that the link and the GPU are both busy.

use std::collections::VecDeque;

use outboard_link::{Direction, FlushMode, TransferHandle, TransferRange};

use crate::{
    call::call_context::CallContext, error::CudaResult, memory::staging::STAGING_CHUNK_BYTES, rpc::request::Request,
    transfer::buffers,
};

const MAX_PARTS_ON_LINK: usize = 4;
const MAX_PARTS_ON_GPU: usize = 2;

/// Copies `range`, whose `remote` address is ignored. `build_copy` returns the driver's copy between the GPU and one
/// part's staging buffer.
pub unsafe fn run_staged_copy<'a>(
    cx: &'a CallContext<'a>,
    range: TransferRange,
    build_copy: &'a dyn Fn(TransferRange) -> CudaResult<Request<'a>>,
) -> CudaResult {
    let buffer_count = range.len.div_ceil(STAGING_CHUNK_BYTES).min(MAX_PARTS_ON_LINK + MAX_PARTS_ON_GPU);
    let staging = (0..buffer_count).map(|_| buffers::acquire_staging_buffer(cx, STAGING_CHUNK_BYTES));
    let staging = staging.collect::<CudaResult<Vec<_>>>()?;
    let parts = range.split(STAGING_CHUNK_BYTES).zip(staging.iter().cycle());
    let (on_link, on_gpu) = (VecDeque::new(), VecDeque::new());
    let mut pipeline = Pipeline { cx, direction: range.direction, build_copy, on_link, on_gpu };
    let result = pipeline.run(parts.map(|(part, buffer)| TransferRange { remote: buffer.address(), ..part }));
    // After an error, no transfer may still use the buffers, and no reply may be left outstanding.
    pipeline.on_link.iter().for_each(|(_, transfer)| _ = cx.worker.session.bulk.wait(transfer));
    pipeline.on_gpu.iter().for_each(|_| _ = cx.receive_reply());
    result.and_then(|()| cx.worker.coherence.acquire())
}

/// The parts in flight. An upload's parts go over the link and then to the GPU, and a download's the other way.
struct Pipeline<'a> {
    cx: &'a CallContext<'a>,
    direction: Direction,
    build_copy: &'a dyn Fn(TransferRange) -> CudaResult<Request<'a>>,

    on_link: VecDeque<(TransferRange, TransferHandle)>,
    on_gpu: VecDeque<TransferRange>,
}

impl Pipeline<'_> {
    unsafe fn run(&mut self, parts: impl Iterator<Item = TransferRange>) -> CudaResult {
        for part in parts {
            self.drain_to(MAX_PARTS_ON_LINK - 1, MAX_PARTS_ON_GPU - 1)?;
            match self.direction {
                Direction::ToWorker => self.start_link_transfer(part),
                Direction::ToClient => self.start_gpu_copy(part)?,
            }
        }
        self.drain_to(0, 0)
    }

    /// Completes parts until at most `link_limit` are on the link and `gpu_limit` on the GPU.
    unsafe fn drain_to(&mut self, link_limit: usize, gpu_limit: usize) -> CudaResult {
        let (session, is_upload) = (self.cx.worker.session, self.direction == Direction::ToWorker);
        loop {
            // The first stage is drained before the second, so that the second starts early.
            let is_link_first = is_upload || self.on_gpu.len() <= gpu_limit;
            if is_link_first && self.on_link.len() > link_limit {
                let Some((part, transfer)) = self.on_link.pop_front() else { continue };
                session.bulk.wait(&transfer).map_err(|error| session.mark_disconnected(error))?;
                if is_upload {
                    self.start_gpu_copy(part)?;
                }
            } else if self.on_gpu.len() > gpu_limit {
                let Some(part) = self.on_gpu.pop_front() else { continue };
                self.cx.receive_reply()?.status.into_result()?;
                if !is_upload {
                    self.start_link_transfer(part);
                }
            } else {
                return Ok(());
            }
        }
    }

    unsafe fn start_link_transfer(&mut self, part: TransferRange) {
        self.on_link.push_back((part, self.cx.worker.session.bulk.start_transfer(part, None)));
    }

    fn start_gpu_copy(&mut self, part: TransferRange) -> CudaResult {
        self.cx.send_for_reply(&mut (self.build_copy)(part)?.with_stream_sync(), FlushMode::Immediate)?;
        self.on_gpu.push_back(part);
        Ok(())
    }
}
