//! Failures that users of other pinned-memory systems have met. Those that follow from a rule of
//! the registry, of regions or of transfers are tested beside that rule.

mod kernels;
mod largest;
mod limits;
mod pinning;
mod process;
mod vendors;
