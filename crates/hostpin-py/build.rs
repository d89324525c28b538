//! Keeps the C API's table pointing into this module, even in a process that has `libhostpin.so`.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
