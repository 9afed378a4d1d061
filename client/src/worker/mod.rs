//! One worker: the connection to it, and the handling of its messages.

mod connection;
mod notices;

pub use connection::WorkerConnection;
