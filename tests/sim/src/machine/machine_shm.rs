//! The machine's `/dev/shm`, which holds the state of simulated hardware. The modelled fabric also includes this file.
//!
//! A worker replaces its `/dev/shm` after it has loaded the libraries, so the directory is opened at load time.

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::LazyLock,
};

static DIRECTORY: LazyLock<Option<File>> = LazyLock::new(|| File::open("/dev/shm").ok());

#[used]
#[unsafe(link_section = ".init_array")]
static INITIALIZER: extern "C" fn() = {
    extern "C" fn open_directory() {
        LazyLock::force(&DIRECTORY);
    }
    open_directory
};

pub fn get_machine_shm_path(name: &str) -> PathBuf {
    match DIRECTORY.as_ref().filter(|_| Path::new("/dev/shm").is_symlink()) {
        Some(directory) => format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into(),
        None => Path::new("/dev/shm").join(name),
    }
}
