//! The client's compilation cache, with NVIDIA's NVRTC, which needs no GPU. Requires `make build/programs/compile`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use outboard_remote_tests::Server;
use outboard_test_support::run_and_capture;
use walkdir::{DirEntry, WalkDir};

const BASE_OPTIONS: &str = "-DEXTRA=1 -arch=sm_90";

/// Returns the compiled code, and whether `ptxas` ran, which means a cache miss.
fn compile_kernel(server: &Server, cache: &Path, options: &str, variables: &[(&str, &str)]) -> (String, bool) {
    let mut program = server.program_command("compile", "shm");
    program.arg("-Xptxas=-v").args(options.split(' ')).env("CUDA_CACHE_PATH", cache).envs(variables.iter().copied());
    let (code, log) = run_and_capture(&mut program).unwrap();
    (code, log.contains("ptxas info"))
}

#[track_caller]
fn assert_miss_then_hit(server: &Server, cache: &Path, options: &str, expected_code: &str) {
    for expected_miss in [true, false] {
        let (code, is_miss) = compile_kernel(server, cache, options, &[]);
        assert!(code == expected_code, "wrong code for {options}");
        assert_eq!(is_miss, expected_miss, "{options}");
    }
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(directory).into_iter().map(Result::unwrap);
    entries.filter(|entry| !entry.file_type().is_dir()).map(DirEntry::into_path).collect()
}

#[test]
fn each_option_set_has_own_entry() {
    let (server, cache) = (Server::start(), tempfile::tempdir().unwrap());
    let extra_options =
        ["--fmad=false", "--ftz=true", "--prec-div=false", "--use_fast_math", "-Xptxas=-O0", "-rdc=true", "-lineinfo"];
    let base_variants = [BASE_OPTIONS, "-DEXTRA=2 -arch=sm_90", "-DEXTRA=1 -arch=sm_80", "-DEXTRA=1 -arch=sm_90a"];
    let extended_variants = extra_options.map(|option| format!("{BASE_OPTIONS} {option}"));
    for options in base_variants.map(String::from).into_iter().chain(extended_variants) {
        let (expected_code, _) = compile_kernel(&server, cache.path(), &format!("{options} --no-cache"), &[]);
        assert_miss_then_hit(&server, cache.path(), &options, &expected_code);
    }
}

#[test]
fn corrupt_entries_are_replaced() {
    let (server, cache) = (Server::start(), tempfile::tempdir().unwrap());
    let (expected_code, _) = compile_kernel(&server, cache.path(), BASE_OPTIONS, &[]);
    let corruptions: [fn(&mut Vec<u8>); 3] = [|bytes| bytes[200] ^= 1, |bytes| bytes.truncate(200), Vec::clear];
    for corrupt in corruptions {
        for path in list_files(cache.path()) {
            let mut bytes = fs::read(&path).unwrap();
            corrupt(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        assert_miss_then_hit(&server, cache.path(), BASE_OPTIONS, &expected_code);
    }
}

#[test]
fn compiles_without_usable_cache() {
    let (server, cache) = (Server::start(), tempfile::tempdir().unwrap());
    let with_unwritable_cache = compile_kernel(&server, Path::new("/dev/null"), BASE_OPTIONS, &[]);
    for variable in [("CUDA_CACHE_DISABLE", "1"), ("CUDA_CACHE_MAXSIZE", "1000")] {
        assert!(compile_kernel(&server, cache.path(), BASE_OPTIONS, &[variable]) == with_unwritable_cache);
        assert_eq!(list_files(cache.path()), Vec::<PathBuf>::new(), "{variable:?}");
    }
}
