//! The daemon's external interfaces: the TLS port for clients, D-Bus, and Prometheus metrics.

mod admission;
mod dbus;
mod lease_rpc;
mod metrics;
mod negotiation;
mod session;
mod session_limit;
mod topology;

pub use admission::Admission;
pub use dbus::serve_dbus;
pub use metrics::serve_metrics;
