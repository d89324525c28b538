//! Choosing a device, and every way to pin memory outside the pools.

mod backings;
mod bad_input;
mod facts;
mod forks;
mod growth;
mod lifetimes;
mod model;
mod names;
mod numa;
mod plugins;
mod ranks;
mod regions;
mod registry;
mod selection;
mod shared_pages;
mod states;
mod unified;
mod vendor_memory;
