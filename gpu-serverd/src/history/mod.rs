//! The record of every lease and unleased program, for `outboard usage`.
//!
//! [`UsageRecorder`] keeps the open records in memory. Its `writer` thread stores them, and answers queries from `store`.

mod record;
mod recorder;
mod store;
mod writer;

pub use record::{Record, get_unix_micros, get_unix_millis};
pub use recorder::UsageRecorder;
