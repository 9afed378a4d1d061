//! The lab's tests that `make test` runs. A boot is slow, so each test makes a series of checks on one machine.

mod bus;
mod config;
mod flashed;
mod guest;
mod image_build;
mod netboot;
mod supervision;
