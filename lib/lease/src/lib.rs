//! The client side of GPU leases, and the placement algorithm that clients and servers share.
//!
//! Each server is the sole authority on its own GPUs. A client reads the status of some servers, calls
//! [`plan_placement`], and sends each chosen server its part of the request, which the server plans again. The API is
//! blocking, because the CUDA client links it. The messages are in [`outboard_protocol::lease`].

mod acquire;
mod acquire_attempt;
mod client;
mod device_groups;
mod error;
mod fan_out;
mod holder_check;
mod locality;
mod placement;
mod query_result;
mod queue;
mod servers;

pub use acquire::{AcquireOptions, WaitReason};
pub use client::LeaseClient;
pub use device_groups::{Device, DeviceGroup, find_device_groups};
pub use error::Error;
pub use outboard_protocol::lease::{DeviceRequest, Holder, Lease};
pub use outboard_types::limits::MAX_PARTIAL_DEVICES;
pub use placement::{CandidateServer, DeviceIndex, plan_placement, plan_swappable_placement};
pub use query_result::{GrantedLease, LeaseQueryResult};
pub use servers::Servers;

/// The environment variable that names a program's lease holder.
pub const LEASE_VARIABLE: &str = "OUTBOARD_LEASE";
