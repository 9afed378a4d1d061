//! Config replication between simulated nodes, with real signatures and real state files.

mod convergence;
mod fixture;
mod numbering;
mod storage;
mod sync;
