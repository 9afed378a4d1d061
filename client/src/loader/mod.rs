//! Copies code images and JIT options to the worker, and loads and unloads them there.

pub mod extent;
pub mod image;
pub mod jit;
pub mod loading;
