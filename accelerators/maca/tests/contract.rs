//! The driver contract, on the simulator.

use hostpin_testkit::{CommandExt, Vendor};

accelerator_contract::contract!(
    accelerator_maca,
    "simulator" => |c| c.clean_env().simulator(Vendor::Maca),
);
