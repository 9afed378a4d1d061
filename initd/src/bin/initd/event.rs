//! What the background threads send to the event loop.

use std::sync::mpsc::SyncSender;

use nix::{sys::reboot::RebootMode, unistd::Pid};
use outboard_appliance::control::{Reply, Request};

use crate::supervisor::Notification;

pub enum Event {
    ChildExited,
    /// The event loop acknowledges the notification on the channel.
    Notification(Pid, Notification, SyncSender<()>),
    Request(Request, SyncSender<Reply>),
    Halt(RebootMode),
    Fatal(anyhow::Error),
}
