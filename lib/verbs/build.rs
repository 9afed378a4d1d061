//! Builds the import library that satisfies the `-libverbs` of `ibverbs-sys`, so that no program links the real library.
//!
//! Each function of `src/functions.txt` becomes a hidden stub that jumps through a table, which `src/library.rs` fills.

use std::{env, fs, path::PathBuf};

fn format_symbol(section: &str, name: &str, body: &str) -> String {
    format!("{section}\n.p2align 3\n.globl {name}\n.hidden {name}\n{name}: {body}\n")
}

fn main() {
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let names = || include_str!("src/functions.txt").lines();
    let table = format_symbol(".bss", "outboard_verbs_addresses", &format!(".zero {}", 8 * names().count()));
    let format_stub =
        |(index, name)| format_symbol(".text", name, &format!("jmp *outboard_verbs_addresses+8*{index}(%rip)"));
    let stubs: String = names().enumerate().map(format_stub).collect();

    // Two objects, so that the linker omits the stubs from a library that defines the functions, as the mock does.
    let mut build = cc::Build::new();
    for (name, source) in [("table.s", table), ("stubs.s", stubs)] {
        let path = output_directory.join(name);
        fs::write(&path, source + ".section .note.GNU-stack,\"\",@progbits\n").expect("OUT_DIR is writable");
        build.file(path);
    }
    build.cargo_metadata(false).compile("ibverbs");
    // Zig, which links the packages, looks only for a shared library. This linker script redirects it to the archive.
    fs::write(output_directory.join("libibverbs.so"), "INPUT(libibverbs.a)\n").expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", output_directory.display());
    println!("cargo::rerun-if-changed=src/functions.txt");
}
