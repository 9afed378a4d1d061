//! Errors, each with a remedy where one is known.

use std::io;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("libibverbs.so.1 cannot be loaded; install libibverbs1 and ibverbs-providers")]
    NoLibrary,
    #[error("libibverbs.so.1 lacks {0}; install rdma-core 32 or later")]
    MissingSymbol(&'static str),
    #[error("the program has registered memory without ibv_fork_init; set RDMAV_FORK_SAFE=1")]
    ForkUnsafe,
    #[error("there is no RDMA device; load ib_uverbs and the adapter's driver, and install ibverbs-providers")]
    NoDevice,
    #[error("{verb} failed on {device}: {}{}", io::Error::from_raw_os_error(*errno), get_remedy(verb, *errno))]
    Verb { verb: &'static str, device: String, errno: i32 },
    #[error("a transfer on {device} failed with status \"{status}\"; check the fabric between the two machines")]
    Transfer { device: String, status: String },
}

fn get_remedy(verb: &str, errno: i32) -> &'static str {
    match (verb, errno) {
        (_, libc::ENOMEM) | ("ibv_reg_mr", libc::EPERM) => "; raise the locked memory limit (ulimit -l)",
        ("ibv_open_device", _) => "; give this user read and write access to /dev/infiniband/uverbs*",
        ("ibv_modify_qp", libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => {
            "; check that the two adapters can reach each other"
        }
        _ => "",
    }
}

pub(crate) fn get_errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}
