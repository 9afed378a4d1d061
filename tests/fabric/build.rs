//! Sets the real library's soname, so that loading by that name finds this library once a test has loaded it by path.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibverbs.so.1");
}
