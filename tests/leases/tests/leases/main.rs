//! End-to-end lease tests on simulated GPUs.

mod access;
mod bus;
mod concurrency;
mod dbus;
mod devices;
mod drains;
mod jobs;
mod lease_keys;
mod monitoring;
mod programs;
mod quotas;
mod revocation;
mod run;
mod signals;
mod state;
mod usage;
mod vms;
mod waiting;
