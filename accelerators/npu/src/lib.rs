//! hostpin's driver for Huawei's Ascend NPUs, over the runtime of CANN.
//!
//! It builds with no CANN installed.

#[doc(hidden)]
pub mod api;
mod driver;
mod host;
#[doc(hidden)]
pub mod numbers;

accelerator_api::export_driver!(npu, driver::Ascend);
