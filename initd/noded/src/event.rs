//! The channels between the main loop and the other tasks.

use anyhow::Result;
use outboard_config::Name;
use outboard_dbus::gpu::Device;
use outboard_dbus::node::Revision;
use outboard_identity::Identity;
use outboard_replication::PeerState;
use tokio::sync::{mpsc, oneshot, watch};

use crate::status::Subsystem;

/// A message from a task to the main loop.
pub enum Event {
    /// The drivers for the hardware that was present at boot are loaded.
    DevicesReady,
    /// The name that the node requests, and the code that the operator must approve.
    EnrollmentPending(Name, String),
    Enrolled(Box<Identity>),
    FabricErrors(Vec<String>),
    GpusChanged(Vec<Device>),
    /// The result of a subsystem's latest attempt, which replaces its previous problems.
    SubsystemResult(Subsystem, Result<()>),
    /// The state of some peers. The reply is the revision to adopt, if any.
    PeerStates(Vec<PeerState>, oneshot::Sender<Option<Revision>>),
}

#[derive(Clone)]
pub struct EventSender(pub mpsc::UnboundedSender<Event>);

impl EventSender {
    pub fn send(&self, event: Event) {
        // This fails only after the main loop has ended, and the process is exiting.
        let _ = self.0.send(event);
    }

    pub fn send_result(&self, subsystem: Subsystem, result: Result<()>) {
        self.send(Event::SubsystemResult(subsystem, result));
    }
}

/// Wakes the receivers of `sender` only if `value` differs from the current value.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}
