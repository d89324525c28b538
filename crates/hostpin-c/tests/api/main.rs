//! What is best checked from Rust. The programs in `tests/client` check the rest, from C and C++.

mod header;
mod lifetimes;
mod panics;
