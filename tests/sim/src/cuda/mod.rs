//! The exports of `libcuda.so.1`. Each module uses only those that are declared before it.

pub mod init;

mod device;

mod capture_rules;
mod graph_store;

pub mod stream;

pub mod capture;
pub mod event;
pub mod memory;
pub mod module;

pub mod context;
pub mod copy;
pub mod function;
pub mod managed;
pub mod memset;
mod observer;
mod pointer;
pub mod pool;
pub mod stream_operations;
pub mod virtual_memory;

mod ipc;
pub mod launch;
mod primary;

pub mod graph;

pub mod graph_exec;

pub mod graph_nodes;
mod user_object;
