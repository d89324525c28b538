//! The simulated device behind the stand-ins for the vendors' libraries.
//!
//! Each stand-in is a [`Profile`] and a list of exports that [`simulator!`] turns into C functions.
//! Nothing here is shared with the drivers, or a wrong declaration would agree with itself.
//! `docs/simulators.md` describes the behaviour and the controls.
//!
//! Addresses travel as integers. They are dereferenced only where the vendor's library would do
//! so, on the word of whoever called the exported function.

pub mod call;
pub mod capture;
mod control;
pub mod copy;
pub mod device;
mod engine;
mod faults;
mod framework;
mod lifecycle;
pub mod managed;
pub mod memory;
pub mod pages;
mod profile;
pub mod runtime;
mod settings;
mod state;
pub mod stream;

pub use call::{In, Out};
pub use lifecycle::install;
pub use profile::{Family, Profile, Result, Status, require};
pub use settings::Attribute;
pub use state::violate;
