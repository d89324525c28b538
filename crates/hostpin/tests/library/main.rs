//! The library through its public API, on the host driver and the simulators.

mod doctor;
mod field_cases;
mod memory;
mod node;
mod offload;
mod pool;
mod rig;
mod storms;
mod transfer;
