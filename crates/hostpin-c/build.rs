//! Gives the library its soname.

fn main() {
    // It has threads and an exit hook, so it must never be unloaded. Its table must hold its own
    // functions, even beside another copy. `rustc-link-arg-cdylib` would reach dependents too.
    println!("cargo::rustc-link-arg=-Wl,-soname,libhostpin.so.1,-z,nodelete,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
