//! Node discovery by DNS-SD over IPv6 link-local multicast, which works before any address is configured.
//!
//! Announcements are unauthenticated, so a discovered address is only a hint that the caller must verify.
//!
//! The responder is built on `hickory-proto` instead of an mDNS daemon such as `mdns-sd`, for two reasons. A peer is
//! dialed only at the source address of its packet, so that a forged address record cannot direct the cluster at a
//! third party, and such a daemon reports the addresses in the records. New IPv6 neighbors are also queried by unicast,
//! which finds them where a switch drops the multicast group.

mod message;
mod responder;

pub use message::Service;
pub use responder::{Links, find_discoverable_links, run};
