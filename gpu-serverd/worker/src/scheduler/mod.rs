//! Reads requests from the link, and runs each as soon as the requests that it depends on have finished.

mod capture_thread;
mod executors;
mod job;
mod queue;
#[cfg(test)]
mod queue_tests;

pub use executors::Executors;
