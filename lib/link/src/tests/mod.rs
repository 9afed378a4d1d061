//! Tests that run both ends of a link in one process.

mod all_links;
mod fixture;
mod rdma;
mod reconnect;
mod slices;
