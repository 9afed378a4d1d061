//! Enables packed relative relocations, which otherwise take a fifteenth of the executable. `initd` uses this too.

use std::process::Command;

/// The first glibc version that supports them.
const MIN_GLIBC_VERSION: [u32; 2] = [2, 36];

fn main() {
    println!("cargo::rerun-if-env-changed=OUTBOARD_GLIBC");
    // The executable is for this machine's glibc or a later one, unless OUTBOARD_GLIBC names another.
    let glibc = std::env::var("OUTBOARD_GLIBC").unwrap_or_else(|_| {
        let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().expect("glibc has getconf");
        String::from_utf8_lossy(&output.stdout).into()
    });
    if glibc.split([' ', '.', '\n']).filter_map(|part| part.parse::<u32>().ok()).ge(MIN_GLIBC_VERSION) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}
