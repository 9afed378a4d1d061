//! Waiting for work requests to complete.

use std::{os::fd::AsFd, time::Duration};

use outboard_verbs::CompletionQueue;

use crate::{
    error::LinkError,
    os::{socket::Socket, spin::SpinWait},
};

/// Waits for at least one completion, and returns the last one's ID. Polls first, then blocks on the queue's channel.
/// Returns an error if `control_socket` closes.
pub(super) fn wait_for_completion(queue: &CompletionQueue, control_socket: &Socket) -> Result<u64, LinkError> {
    let mut spin = SpinWait::new(Duration::from_millis(1));
    let mut is_armed = false;
    loop {
        let mut last_id = None;
        queue.poll(|completion| last_id = Some(completion.id))?;
        match last_id {
            Some(id) => return Ok(id),
            None if is_armed => {
                control_socket.wait_for_readable(queue.as_fd(), Duration::from_secs(1))?;
                is_armed = false;
            }
            None if spin.spin_once() => {}
            None => is_armed = queue.arm().map(|()| true)?,
        }
    }
}
