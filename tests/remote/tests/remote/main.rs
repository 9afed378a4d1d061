//! End-to-end tests of the programs in `dist/`, on the simulated GPU. `make dist fixtures` builds what they run.

mod connect_errors;
mod fabric_manager;
mod handshake;
mod lifecycle;
mod links;
mod malformed_input;
mod nvrtc;
mod previous_release;
mod profiling;
mod programs;
mod tls;
mod verify;
