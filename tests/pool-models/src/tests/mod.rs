//! The properties of the arena and of the policy.

mod arena;
mod policy;
