//! hostpin's driver for Intel GPUs, over Level Zero. It registers memory, and does not copy.
//!
//! It builds with no Level Zero installed.

#[doc(hidden)]
pub mod api;
mod driver;
#[doc(hidden)]
pub mod numbers;

accelerator_api::export_driver!(xpu, driver::Intel);
