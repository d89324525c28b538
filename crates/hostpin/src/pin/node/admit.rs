//! Decides a request together with the node's other processes, without waiting for any of them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::account::{ACCOUNT, Account, Item, now, warn_once};
use super::census::{Census, Holder};
use super::file::random;
use super::layout::{Ask, Kind};
use crate::base::os::inspect::InFile;
use crate::base::system::Scope;
use crate::base::{Config, Error, Result, Shortfall, Tag, format_size};

/// What a process wants to add to its account.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) config: &'a Arc<Config>,
    pub(crate) kind: Kind,
    /// The most that it can use.
    pub(crate) bytes: u64,
    pub(crate) tag: Option<Tag>,
    /// Where the bytes lie, if they are those of a shared file.
    pub(crate) at: Option<InFile>,
    pub(crate) driver: Option<&'a str>,
}

/// Why a request was not granted.
#[derive(Debug)]
pub(crate) struct Refusal {
    error: Error,
    /// The processes that share the limit, unless it is this one's alone.
    scope: Option<Scope>,
    /// There was room until another process asked for it too.
    is_contended: bool,
}

impl Refusal {
    pub(crate) fn new(error: Error, scope: Option<Scope>) -> Self {
        Self {
            error,
            scope,
            is_contended: false,
        }
    }
}

/// Says how many bytes may be granted, given what the node holds.
type Rule<'a> = &'a mut dyn FnMut(Census<'_>) -> Result<u64, Refusal>;

/// Runs `attempt`, and again after a random pause while other processes ask for the same room.
/// The pauses come to 13 ms at most. The caller holds no lock.
pub(crate) fn patiently<T>(mut attempt: impl FnMut() -> Result<T, Refusal>) -> Result<T> {
    let mut longest_pause = 50;
    let outcome = loop {
        match attempt() {
            Err(refusal) if refusal.is_contended && longest_pause <= 6400 => {
                std::thread::sleep(Duration::from_micros(random() % longest_pause));
                longest_pause *= 2;
            }
            outcome => break outcome,
        }
    };
    warn_once();
    outcome.map_err(|refusal| refusal.error)
}

/// Enters a request that no other process has a say in.
pub(crate) fn record(mut request: Request<'_>) -> Item {
    let mut account = ACCOUNT.lock();
    account.attend(request.config, false);
    request.at.take_if(|_| !account.has_room_for_a_row());
    account.grant(&request, request.bytes)
}

/// Enters as much of a request as `rule` allows. The rule must not use the account.
pub(crate) fn admit(mut request: Request<'_>, rule: Rule<'_>) -> Result<Item, Refusal> {
    let mut account = ACCOUNT.lock();
    account.attend(request.config, true);
    request.at.take_if(|_| !account.has_room_for_a_row());
    // A request that does not fit is never written down, so it gets nobody else refused.
    request.bytes = account.judge(&request, false, rule)?;
    if account.seat.is_none() {
        return Ok(account.grant(&request, request.bytes));
    }
    let (bytes, kind, shared) = (request.bytes, request.kind, request.at.is_some());
    account.set_ask(
        Ask {
            bytes,
            kind,
            shared,
        },
        request.at,
    );
    account.publish();
    let confirmed = account.judge(&request, true, rule);
    account.set_ask(Ask::default(), None);
    match confirmed {
        Ok(bytes) => Ok(account.grant(&request, bytes)),
        Err(refusal) => {
            account.publish();
            Err(Refusal {
                is_contended: true,
                ..refusal
            })
        }
    }
}

impl Account {
    fn set_ask(&mut self, ask: Ask, at: Option<InFile>) {
        self.notes_are_stale |= self.asked_at != at;
        (self.entry.ask, self.asked_at) = (ask, at);
    }

    fn grant(&mut self, request: &Request<'_>, bytes: u64) -> Item {
        request.driver.inspect(|driver| self.uses_driver(driver));
        self.add(request.kind, bytes, request.tag, request.at)
    }

    /// Asks `rule` about the entries as they are, which overstate what is held. Unless that grants
    /// everything, it is asked again without the dead, and with shared files counted once.
    fn judge(
        &mut self,
        request: &Request<'_>,
        counts_asks: bool,
        rule: Rule<'_>,
    ) -> Result<u64, Refusal> {
        let (mut others, own, kind) = (self.others(), self.own(), request.kind);
        let has_ledger = self.seat.is_some();
        let mut ask = |others: &[Holder]| {
            let census = Census {
                own: Some(&own),
                others,
                kind,
                counts_asks,
                has_ledger,
                at: request.at,
            };
            rule(census).map(|bytes| bytes.min(request.bytes))
        };
        let rough = ask(&others);
        let Some(seat) = &mut self.seat else {
            return rough;
        };
        if rough.as_ref().is_ok_and(|&bytes| bytes == request.bytes) {
            return rough;
        }
        others.retain(|other| {
            (held_by(other) > 0 || other.entry.ask.bytes > 0) && seat.is_alive(other)
        });
        for other in &mut others {
            if other.entry.shared_bytes(kind) > 0 || other.entry.ask.shared {
                seat.read_notes(other);
            }
        }
        ask(&others).map_err(|refusal| self.explain(refusal, others))
    }

    /// Adds the largest holders to the error, and lets borrowers know if they could have helped.
    fn explain(&mut self, mut refusal: Refusal, mut holders: Vec<Holder>) -> Refusal {
        let (Some(scope), Some(seat)) = (refusal.scope, &self.seat) else {
            return refusal;
        };
        holders.retain(|holder| scope.holds(&holder.entry.place));
        let others_pin = Census::of(&holders, Kind::Pinned).total(scope);
        holders.push(Holder::new(seat.slot, self.entry, Some(self.notes())));
        holders.retain(|holder| held_by(holder) > 0);
        holders.sort_by_key(|holder| Reverse(held_by(holder)));
        let names = Vec::from_iter(holders.iter_mut().take(3).map(|holder| {
            seat.read_notes(holder);
            let tag = holder.tags().into_iter().max_by_key(|(_, bytes)| *bytes);
            let tag = tag.map(|(tag, _)| format!(" ({})", tag.replace(char::is_control, " ")));
            let held = format_size(held_by(holder));
            format!("pid {} has {held}{}", holder.pid(), tag.unwrap_or_default())
        }));
        if !names.is_empty() {
            refusal.error = refusal
                .error
                .and(format_args!("on this node, {}", names.join(", ")));
        }
        if matches!(refusal.error.shortfall(), Some(Shortfall::Exactly(it)) if it as u64 <= others_pin)
        {
            self.entry.short_at = now();
            self.publish();
        }
        refusal
    }
}

/// Memory that is being pinned is promised as well, and pageable memory is promised first.
fn held_by(holder: &Holder) -> u64 {
    let pinned_or_coming = holder.bytes(Kind::Pinned).max(holder.bytes(Kind::Promised));
    pinned_or_coming.saturating_add(holder.bytes(Kind::Pageable))
}
