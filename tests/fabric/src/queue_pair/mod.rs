//! One end of a reliable connection, with an adapter thread that processes packets while no other thread polls.
//!
//! Data moves as fast as it can be copied. Only completions are delayed, since a program may not use data before them.

mod handle;
mod requester;
mod responder;
mod state;

pub use handle::QueuePairHandle;
