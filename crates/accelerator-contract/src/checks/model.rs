//! The check that runs random programs. [`crate::programs`] describes how.

use crate::rig::Rig;
use crate::verdict::Verdict;

group! { model:
    programs [] "Random programs of every call that the device claims see the bytes and the completion that the trait promises.",
}

fn programs(rig: &Rig) -> Verdict {
    super::driver::states_its_facts(rig)?;
    crate::programs::check(rig)
}
