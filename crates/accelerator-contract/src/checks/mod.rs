//! The list of checks. Each module holds one group, and each check states its own rule.

use std::thread;

use accelerator_api::Capabilities;

use crate::rig::Rig;
use crate::verdict::{Stop, Verdict};

/// Defines a module's `CHECKS`. A check's name is `GROUP::FUNCTION`.
macro_rules! group {
    ($group:ident: $($function:ident [$($needs:ident)*] $rule:literal,)*) => {
        pub const CHECKS: &[super::Check] = &[$(super::Check {
            name: concat!(stringify!($group), "::", stringify!($function)),
            rule: $rule,
            needs: accelerator_api::Capabilities::empty()
                $(.union(accelerator_api::Capabilities::$needs))*,
            body: $function,
        }),*];
    };
}

mod copy;
mod driver;
mod errors;
mod fork;
mod huge;
mod leaks;
mod memory;
mod model;
mod order;
mod register;

pub(crate) use errors::{IMPOSSIBLE, refused};
pub(crate) use register::{lies_at, reported};

/// One promise of a driver, and the code that holds it to that promise.
#[derive(Debug)]
pub struct Check {
    name: &'static str,
    rule: &'static str,
    needs: Capabilities,
    body: fn(&Rig) -> Verdict,
}

impl Check {
    /// Its name, such as `copy::exact_bytes`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The promise, in a sentence.
    pub fn rule(&self) -> &'static str {
        self.rule
    }

    /// What a device must claim for the check to apply.
    pub fn needs(&self) -> Capabilities {
        self.needs
    }

    /// Why the check does not apply to a device that claims `claimed`, if it does not.
    pub(crate) fn unmet_by(&self, claimed: Capabilities) -> Option<String> {
        let missing = self.needs - claimed;
        (!missing.is_empty()).then(|| format!("the device does not claim {}", list(missing)))
    }

    pub(crate) fn run(&self, rig: &Rig) -> Verdict {
        if let Some(reason) = self.unmet_by(rig.info().capabilities) {
            return Err(Stop::Unsupported(reason));
        }
        // The other checks compute with these facts, so they must not run on absurd ones.
        if !self.needs.is_empty() {
            driver::states_its_facts(rig)?;
        }
        let verdict = (self.body)(rig);
        if !matches!(verdict, Err(Stop::Failed { .. })) {
            rig.release_all()?;
        }
        verdict
    }
}

/// The check that tells a suite what the device claims. Nothing else can run if it fails.
pub(crate) const FIRST: &Check = &driver::CHECKS[0];

/// Every check, in the order in which reports list them.
pub fn checks() -> impl Iterator<Item = &'static Check> {
    let groups = [
        driver::CHECKS,
        register::CHECKS,
        memory::CHECKS,
        copy::CHECKS,
        order::CHECKS,
        errors::CHECKS,
        leaks::CHECKS,
        huge::CHECKS,
        model::CHECKS,
    ];
    groups.into_iter().flatten()
}

pub(crate) fn list(capabilities: Capabilities) -> String {
    capabilities.names().collect::<Vec<_>>().join(", ")
}

/// Runs `work` on `count` new threads at once, giving each its number.
pub(crate) fn on_threads<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Verdict<T> + Sync,
) -> Verdict<Vec<T>> {
    let (start, work) = (&std::sync::Barrier::new(count), &work);
    thread::scope(|scope| {
        let spawn = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

/// Runs `work` on a thread that has never called the driver, and that then ends.
pub(crate) fn on_new_thread<T: Send>(work: impl FnOnce() -> Verdict<T> + Send) -> Verdict<T> {
    let ended = thread::scope(|scope| scope.spawn(work).join());
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_capability_has_a_check() {
        let tested = checks().fold(Capabilities::empty(), |all, check| all | check.needs());
        assert_eq!(tested, Capabilities::all());
    }
}
