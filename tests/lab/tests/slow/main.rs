//! Tests that are too slow for `make test`.

mod guests;
mod hardware;
mod netboot;
mod rack;
mod services;
mod verity;
