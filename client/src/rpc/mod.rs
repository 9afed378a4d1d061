//! Requests, cached replies, and operations on the raw connection to a worker.

pub mod connection;
pub mod reply_cache;
pub mod request;
pub mod spill;
