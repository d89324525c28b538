//! The driver contract, on the simulator.

use hostpin_testkit::{CommandExt, Vendor};

accelerator_contract::contract!(
    accelerator_musa,
    "simulator" => |c| c.clean_env().simulator(Vendor::Musa),
);
