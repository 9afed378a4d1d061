//! Tests of the inventory and the pool, against a mock kernel unless stated otherwise.

mod assignment;
mod crash_recovery;
mod creation;
mod fixture;
mod mock;
mod port_selection;
mod real_kernel;
