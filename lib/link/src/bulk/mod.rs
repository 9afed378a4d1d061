//! Bulk transfers between the client's memory and the worker's arena.

pub mod channel;
pub mod range;
pub mod stream;
pub mod transfers;
