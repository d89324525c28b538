//! A stand-in for Moore Threads' `libmusart.so`, which has CUDA's names under the prefix `musa`.

use simulator_core::{Profile, runtime, runtime_profile};

static MUSA: Profile = runtime_profile!("musa", "musa", 50_200, "MusartUnloading");

runtime! { MUSA, "musa";
    register HostRegister(address: usize, len: usize, flags: u32) =>
        memory::register(address, len, flags);
    host_alloc HostAlloc(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Host, len, flags)?);
}
