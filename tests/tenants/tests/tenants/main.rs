//! Tenants that share simulated GPUs: memory limits, scheduling weights, swap and the worker sandbox.

mod limits;
mod program;
mod sandbox;
mod swap;
mod weights;
