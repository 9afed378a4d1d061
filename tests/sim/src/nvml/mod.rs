//! The exports of `libnvidia-ml.so.1`.

mod device;
mod handles;
mod health;
mod mig;
mod status;
