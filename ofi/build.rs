//! Keeps the library mapped: libfabric unloads providers at exit, while a service thread may run.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
