//! Prometheus metrics: their encoding, and the HTTP server that `gpu-serverd` and `noded` share.

mod metric_set;
mod server;

pub use metric_set::{Labels, Metric, MetricSet, Value};
pub use prometheus_client::metrics::MetricType::{Counter, Gauge};
pub use server::serve_metrics;
