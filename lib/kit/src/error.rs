//! The errors of building a volume.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}, which belongs in the guest kit; keep dist/bin and dist/lib together", path.display())]
    Source { path: PathBuf, source: io::Error },
    #[error("cannot read the user data {}", path.display())]
    UserData { path: PathBuf, source: io::Error },
    #[error("cannot write {}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("a guest can reach no GPU server of the cluster file; give one an address that is not loopback")]
    NoServer,
}
