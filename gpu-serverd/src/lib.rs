//! Serves this machine's GPUs. The daemon authenticates clients, manages leases, and starts one sandboxed worker
//! process for each client process.
//!
//! Each module imports only from the modules before it in this list: `refusal`, `credentials`, `accounts`, `broker`,
//! `gpus`, `history`, `pool`, `quotas`, `swap`, `leases`, `state_directory`, `services`, `api`, `daemon`, `cli`.
//! Asynchronous code runs on one thread, so code between two `await` points is atomic with respect to other tasks.

mod accounts;
mod api;
mod broker;
mod cli;
mod credentials;
mod daemon;
mod gpus;
mod history;
mod leases;
mod pool;
mod quotas;
mod refusal;
mod services;
mod state_directory;
mod swap;

pub use cli::{command, main};
