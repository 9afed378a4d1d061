//! A connection's entry in the queue, and its long poll.

use std::sync::Arc;
use std::time::Duration;

use outboard_protocol::lease::{Gpu, LeaseRequest, REMOVED_FROM_QUEUE_STATUS, ServerStatus, Ticket};
use outboard_protocol::{Refusal, Response};
use tokio::time::timeout;

use super::queue::Waiter;
use super::status::StatusReporter;
use crate::history::get_unix_micros;
use crate::refusal::refuse_unavailable;

/// It bounds the delay of changes that cause no notification, such as a fault or the exit of an unleased program.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping this leaves the queue.
pub struct QueueEntry {
    status: Arc<StatusReporter>,
    ticket: Ticket,
    /// The free bytes of each device in the last response.
    reported_free_bytes: Option<Vec<u64>>,
}

fn list_free_bytes(gpus: &[Gpu]) -> Option<Vec<u64>> {
    Some(gpus.iter().map(Gpu::free_bytes).collect())
}

impl QueueEntry {
    pub(super) fn join(status: Arc<StatusReporter>, tenant: &str, request: &LeaseRequest) -> Response<Self> {
        let result = status.manager.edit_queue(|queue| queue.add_connection(request, tenant, get_unix_micros()));
        Ok(Self { ticket: result.map_err(refuse_unavailable)?, status, reported_free_bytes: None })
    }

    /// Returns once the capacity that is free for this entry differs from the last result, or after a timeout.
    pub async fn poll_status(&mut self) -> Response<ServerStatus> {
        let mut changes = self.status.manager.capacity_changed.subscribe();
        let wait_for_change = async {
            while list_free_bytes(&self.status.list_gpus(Some(self.ticket)).0) == self.reported_free_bytes {
                let _ = changes.changed().await;
            }
        };
        let _ = timeout(LONG_POLL_TIMEOUT, wait_for_change).await;
        let status = self.status.get_status_for(Some(self.ticket)).await;
        self.reported_free_bytes = list_free_bytes(&status.gpus);
        let reason = "an admin has cancelled the request, or its holder has got the devices from another request";
        let is_ticket_stale =
            self.status.manager.lock_table().queue.find_waiter(self.ticket).map(Waiter::is_ticket_stale);
        let is_ticket_stale = is_ticket_stale.ok_or_else(|| Refusal::new(REMOVED_FROM_QUEUE_STATUS, reason))?;
        Ok(ServerStatus { is_ticket_stale, ..status })
    }
}

impl Drop for QueueEntry {
    fn drop(&mut self) {
        self.status.manager.edit_queue(|queue| queue.remove_connection(self.ticket));
    }
}
