//! A mock of Linux with SR-IOV adapters.

mod kernel;
pub mod machine;
