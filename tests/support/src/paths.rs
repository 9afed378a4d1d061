//! Paths in the repository, including the build outputs in `dist/` and `build/`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

/// Returns the absolute path of `relative_path`, which is relative to the repository root and need not exist.
pub fn get_repository_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(relative_path)
}

/// Returns the absolute path of a build output, such as `dist/bin/outboard`. Panics if it does not exist.
#[track_caller]
pub fn get_artifact_path(relative_path: &str) -> PathBuf {
    let path = get_repository_path(relative_path);
    assert!(path.exists(), "{} is missing; run `make dist fixtures`", path.display());
    path
}

/// Returns an `LD_LIBRARY_PATH` with `library_directory` and the modelled fabric, which simulates RDMA adapters.
#[track_caller]
pub fn get_library_path_with_fabric(library_directory: &str) -> OsString {
    std::env::join_paths([get_artifact_path(library_directory), get_artifact_path("build/fabric")]).unwrap()
}
