//! Who holds memory on the node, as its ledger says.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::node::{self, Census, Holder, Kind};
use super::share::Share;
use crate::base::system::{Limit, Scope, System};
use crate::base::{Config, Result};

/// The figures of all this user's processes that share the node's ledger.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NodeStats {
    /// Each live process, the largest first.
    pub processes: Vec<ProcessStats>,
    /// What they pin together. Memory that several of them map counts once.
    pub pinned_bytes: u64,
    /// What they hold together that is not pinned.
    pub pageable_bytes: u64,
    /// What they are faulting in, which the kernel does not count yet.
    pub promised_bytes: u64,
    /// What they may pin together under the reader's settings: `node_budget`, or else the total up
    /// to which they borrow.
    pub limit_bytes: Option<u64>,
    /// Where that figure comes from, in words.
    pub limit_source: Option<String>,
    /// The memory that the reader could still get, after those promises.
    pub available_bytes: Option<u64>,
    /// Why the ledger was not read, in which case no process is listed.
    pub ledger_problem: Option<String>,
}

/// One process in the node's ledger.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProcessStats {
    /// Its id in its own container, so two processes may have the same.
    pub pid: u32,
    /// Its place in the ledger, which no other live process has.
    pub slot: usize,
    /// The start of its command line.
    pub command: String,
    /// The drivers that it has pinned through.
    pub drivers: Vec<String>,
    /// What it pins, with its pools' idle memory and the whole of what it shares.
    pub pinned_bytes: u64,
    /// What it holds that is not pinned.
    pub pageable_bytes: u64,
    /// What it is faulting in.
    pub promised_bytes: u64,
    /// The bytes in use under each tag. Those in its pools are as they were when one last grew or
    /// was trimmed, or when the process last read its statistics.
    pub tags: BTreeMap<String, u64>,
}

/// One reading of the ledger.
pub(crate) struct Reading {
    holders: Vec<Holder>,
    problem: Option<String>,
}

impl Reading {
    pub(crate) fn take(config: &Config) -> Self {
        let holders = match node::folder_for(config) {
            None if config.ledger => Err("sysroot is not a folder".to_owned()),
            None => Err("the setting ledger:off turns it off".to_owned()),
            Some(folder) => node::read_holders(&folder, config.sysroot.is_some())
                .map_err(|why| format!("{}: {why}", folder.display())),
        };
        let problem = holders.as_ref().err().cloned();
        Self {
            holders: holders.unwrap_or_default(),
            problem,
        }
    }

    /// What the processes within `scope` pin.
    pub(crate) fn pinned(&self, scope: Scope) -> u64 {
        Census::of(&self.holders, Kind::Pinned).total(scope)
    }

    /// The least room that `system` has, after what has been promised.
    pub(crate) fn available(&self, system: &System) -> Option<Limit> {
        let promised = Census::of(&self.holders, Kind::Promised);
        let rooms = system.rooms().into_iter().map(|room| Limit {
            bytes: room.bytes.saturating_sub(promised.total(room.scope)),
            ..room
        });
        rooms.min_by_key(|room| room.bytes)
    }

    pub(crate) fn stats(&self, share: &Share) -> NodeStats {
        let total = |kind| Census::of(&self.holders, kind).total(Scope::Machine);
        let mut processes = Vec::from_iter(self.holders.iter().map(|holder| ProcessStats {
            pid: holder.pid(),
            slot: holder.slot,
            command: holder.command().to_owned(),
            drivers: holder.drivers().to_vec(),
            pinned_bytes: holder.bytes(Kind::Pinned),
            pageable_bytes: holder.bytes(Kind::Pageable),
            promised_bytes: holder.bytes(Kind::Promised),
            tags: holder.tags(),
        }));
        processes.sort_by_key(|it| Reverse((it.pinned_bytes, it.pageable_bytes)));
        NodeStats {
            processes,
            pinned_bytes: total(Kind::Pinned),
            pageable_bytes: total(Kind::Pageable),
            promised_bytes: total(Kind::Promised),
            limit_bytes: share.of_node().map(|limit| limit.bytes),
            limit_source: share.of_node().map(|limit| limit.source.clone()),
            available_bytes: self
                .available(&System::of(&share.config))
                .map(|it| it.bytes),
            ledger_problem: self.problem.clone(),
        }
    }
}

pub(crate) fn read() -> Result<NodeStats> {
    let share = Share::current()?;
    Ok(Reading::take(&share.config).stats(&share))
}
