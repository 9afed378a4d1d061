//! The driver's objects. The calls that operate on them are in [`crate::cuda`].

mod driver;
mod graph;
mod memory;
mod objects;

pub use driver::*;
pub use graph::*;
pub use memory::*;
pub use objects::*;
