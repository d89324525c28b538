//! Choosing a device, and every way to pin memory outside the pools.

mod backings;
mod bad_input;
mod facts;
mod lifetimes;
mod model;
mod numa;
mod plugins;
mod ranks;
mod regions;
mod registry;
mod selection;
mod states;
mod unified;
