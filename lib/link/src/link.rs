//! One end of an established link.

use std::sync::Arc;

use outboard_protocol::LinkKind;

use crate::{
    message::{MessageReceiver, MessageSender},
    reconnect_queue::ReconnectQueue,
    traffic::TrafficCounters,
    waiter::LinkWaiter,
};

pub struct Link {
    pub kind: LinkKind,
    pub sender: Arc<dyn MessageSender>,
    pub receiver: Box<dyn MessageReceiver>,
    pub waiter: Arc<LinkWaiter>,
    pub traffic: Arc<TrafficCounters>,
    pub reconnect_queue: ReconnectQueue,
}
