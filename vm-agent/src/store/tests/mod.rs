//! Tests of the store in a temporary directory, with the real `qemu-img` and `mke2fs`.

mod data_disk;
mod fixture;
mod images;
mod lifecycle;
mod transfer;
