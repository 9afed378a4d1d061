//! A `gpu-serverd` with its own keys, and CUDA programs that use it.

mod idle_client;
mod server;

pub use idle_client::IdleClient;
pub use server::{LINKS, Server, parse_serving_worker};
