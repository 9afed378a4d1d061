//! The main loop: waits for any event, then reconciles the machine with the active config.

mod main_loop;
mod reconcile;
mod requests;
mod state;

pub use main_loop::run;
