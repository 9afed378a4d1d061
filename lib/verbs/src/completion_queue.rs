//! Completion queues and their event channels.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use ibverbs_sys::*;

use crate::{descriptor::WatchedDescriptor, device::Device, error::Error, handle::Handle};

const POLL_BATCH_SIZE: u8 = 16;

pub struct Completion {
    pub id: u64,
    pub immediate: u32,
}

struct EventChannel {
    device: Arc<Device>,
    handle: Handle<ibv_comp_channel>,
    descriptor: WatchedDescriptor,
}

impl EventChannel {
    fn is_intact(&self) -> bool {
        self.descriptor.is_intact() && self.device.command_descriptor.is_intact()
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        if self.is_intact() {
            // SAFETY: `self` owns the channel, and its queue has been destroyed.
            unsafe { ibv_destroy_comp_channel(self.handle.0) };
        }
    }
}

/// A completion queue. Its descriptor becomes readable at the first completion after [`Self::arm`].
pub struct CompletionQueue {
    pub(crate) handle: Handle<ibv_cq>,
    channel: EventChannel,
}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, capacity: u16) -> Result<Arc<Self>, Error> {
        let context = device.context.0;
        // SAFETY: the context is open, and each result is checked before it is used.
        unsafe {
            let handle = device.check_pointer("ibv_create_comp_channel", ibv_create_comp_channel(context))?;
            let channel =
                EventChannel { device: device.clone(), descriptor: WatchedDescriptor::new((*handle.0).fd), handle };
            libc::fcntl((*channel.handle.0).fd, libc::F_SETFL, libc::O_NONBLOCK);
            let queue = ibv_create_cq(context, capacity.into(), ptr::null_mut(), channel.handle.0, 0);
            Ok(Arc::new(Self { handle: device.check_pointer("ibv_create_cq", queue)?, channel }))
        }
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }

    /// Whether the program has left the descriptors of the queue and its device open.
    pub(crate) fn is_intact(&self) -> bool {
        self.channel.is_intact()
    }

    /// Passes one batch of completions to `on_completion`, and returns their number. A failed one is an error.
    #[inline]
    pub fn poll(&self, mut on_completion: impl FnMut(Completion)) -> Result<usize, Error> {
        let device = self.device();
        let mut batch = [ibv_wc::default(); POLL_BATCH_SIZE as usize];
        // SAFETY: `batch` has `POLL_BATCH_SIZE` entries.
        let count = device
            .context()
            .ops
            .poll_cq
            .map(|poll| unsafe { poll(self.handle.0, POLL_BATCH_SIZE.into(), batch.as_mut_ptr()) });
        let count = count
            .and_then(|count| usize::try_from(count).ok())
            .ok_or_else(|| device.make_error("ibv_poll_cq", libc::EIO))?;
        for entry in &batch[..count] {
            if let Some((status, _)) = entry.error() {
                // SAFETY: the function returns a static string for every status.
                let status = unsafe { CStr::from_ptr(ibv_wc_status_str(status)) };
                return Err(Error::Transfer { device: device.name.clone(), status: status.to_string_lossy().into() });
            }
            on_completion(Completion { id: entry.wr_id(), immediate: u32::from_be(entry.imm_data) });
        }
        Ok(count)
    }

    /// Discards earlier events and requests one more. Poll again before blocking, because completions that are already
    /// queued generate no event.
    pub fn arm(&self) -> Result<(), Error> {
        let (device, mut queue, mut context) = (self.device(), ptr::null_mut(), ptr::null_mut());
        if !self.channel.descriptor.is_intact() {
            return Err(device.make_error("ibv_get_cq_event", libc::EBADF));
        }
        // SAFETY: the output pointers refer to local variables, and the channel is non-blocking.
        unsafe {
            while ibv_get_cq_event(self.channel.handle.0, &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
            let status = device.context().ops.req_notify_cq.map_or(libc::EOPNOTSUPP, |arm| arm(self.handle.0, 0));
            device.check_status("ibv_req_notify_cq", status)
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.handle.0).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if self.is_intact() {
            // SAFETY: queue pairs hold a reference to their queues, so none is left. Every event has been acknowledged.
            unsafe { ibv_destroy_cq(self.handle.0) };
        }
    }
}
