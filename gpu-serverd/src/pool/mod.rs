//! Starts worker processes, assigns them to clients, and tracks them across restarts of the daemon.

mod environment;
mod launch;
mod records;
mod running;
mod spare;
mod worker_pool;

pub use launch::WorkerPolicy;
pub use records::ClientInfo;
pub use running::{RunningWorker, RunningWorkers};
pub use spare::SpareWorker;
pub use worker_pool::WorkerPool;
