//! Adds up what the node's processes hold. This is arithmetic alone.

use std::collections::BTreeMap;

use super::layout::{self, Entry, Kind, Notes};
use crate::base::os::inspect::InFile;
use crate::base::system::Scope;

/// One process, as the ledger has it.
#[derive(Debug)]
pub(crate) struct Holder {
    pub(crate) slot: usize,
    pub(super) entry: Entry,
    /// Without its notes, the bytes that it shares count as its own.
    pub(super) notes: Option<Box<Notes>>,
}

impl Holder {
    pub(super) fn new(slot: usize, entry: Entry, notes: Option<Notes>) -> Self {
        let notes = notes.map(Box::new);
        Self { slot, entry, notes }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.entry.pid
    }

    pub(crate) fn bytes(&self, kind: Kind) -> u64 {
        self.entry.bytes(kind)
    }

    pub(crate) fn command(&self) -> &str {
        self.notes.as_ref().map_or("", |notes| &notes.command)
    }

    pub(crate) fn drivers(&self) -> &[String] {
        self.notes.as_ref().map_or(&[], |notes| &notes.drivers)
    }

    pub(crate) fn tags(&self) -> BTreeMap<String, u64> {
        let tags = self.notes.iter().flat_map(|notes| &notes.tags);
        let tags = tags.map(|(tag, name, bytes)| match *tag == self.entry.tag {
            true => (name.clone(), self.entry.tag_bytes),
            false => (name.clone(), *bytes),
        });
        tags.filter(|(_, bytes)| *bytes > 0).collect()
    }
}

/// The bytes of one kind on the node.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Census<'a> {
    /// This process, which is under every limit that it asks about.
    pub(super) own: Option<&'a Holder>,
    pub(super) others: &'a [Holder],
    pub(super) kind: Kind,
    pub(super) counts_asks: bool,
    /// Whether the others could be read. If not, nothing says that there are none.
    pub(crate) has_ledger: bool,
    /// Where the request lies, if it is in a shared file that the ledger can list.
    pub(crate) at: Option<InFile>,
}

type Extent = (InFile, u64);

impl<'a> Census<'a> {
    /// What `holders` have been granted.
    pub(crate) fn of(holders: &'a [Holder], kind: Kind) -> Self {
        Self {
            own: None,
            others: holders,
            kind,
            counts_asks: false,
            has_ledger: true,
            at: None,
        }
    }

    /// A number that stays the same while no other process changes anything.
    pub(crate) fn fingerprint(&self) -> u64 {
        let version = |it: &Holder| u64::from(it.entry.token) << 32 | u64::from(it.entry.serial);
        layout::checksum(self.others.iter().map(version))
    }

    /// The bytes within `scope`. Those of a shared file count once.
    pub(crate) fn total(&self, scope: Scope) -> u64 {
        self.total_with(scope, None)
    }

    /// How many more bytes `scope` can have before it passes `limit`. A request for `bytes` at a
    /// place in a file has room besides for the part of it that is counted already.
    pub(crate) fn room(&self, scope: Scope, limit: u64, bytes: u64) -> u64 {
        let total = self.total(scope);
        let added = self.at.map_or(bytes, |at| {
            self.total_with(scope, Some((at, bytes))) - total
        });
        (limit.saturating_sub(total)).saturating_add(bytes.saturating_sub(added))
    }

    /// This process's bytes, with those of a shared file divided among all who hold them.
    pub(crate) fn own_part(&self) -> u64 {
        self.own.map_or(0, |own| {
            let parts = self
                .extents(own)
                .map(|(at, bytes)| bytes.div_ceil(self.sharers(at, bytes)));
            parts.fold(self.private(own), u64::saturating_add)
        })
    }

    /// How many processes, with this one, hold these bytes of a file. Their middle stands for them,
    /// so neighbours that share a page are not counted.
    pub(crate) fn sharers(&self, at: InFile, bytes: u64) -> u64 {
        let middle = at.offset.saturating_add(bytes / 2);
        let covers = |(theirs, len): Extent| {
            theirs.file == at.file && middle.checked_sub(theirs.offset).is_some_and(|it| it < len)
        };
        1 + (self.others.iter().filter(|it| self.extents(it).any(covers))).count() as u64
    }

    fn total_with(&self, scope: Scope, more: Option<Extent>) -> u64 {
        let (mut total, mut extents) = (0_u64, Vec::from_iter(more));
        let others = self.others.iter().filter(|it| scope.holds(&it.entry.place));
        for holder in others.chain(self.own) {
            total = total.saturating_add(self.private(holder));
            if holder.notes.is_some() {
                extents.extend(self.extents(holder));
            }
        }
        extents.sort_unstable();
        let mut reached = InFile::default();
        for (at, bytes) in extents {
            let end = InFile {
                offset: at.offset.saturating_add(bytes),
                ..at
            };
            if end > reached {
                total = total.saturating_add(end.offset - at.max(reached).offset);
                reached = end;
            }
        }
        total
    }

    /// The holder's bytes that are not among its [`extents`](Self::extents).
    fn private(&self, holder: &Holder) -> u64 {
        let (entry, has_rows) = (&holder.entry, holder.notes.is_some());
        let granted = match has_rows {
            true => entry.private[self.kind as usize],
            false => entry.bytes(self.kind),
        };
        let asks =
            self.counts_asks && entry.ask.kind == self.kind && !(entry.ask.shared && has_rows);
        granted.saturating_add(if asks { entry.ask.bytes } else { 0 })
    }

    fn extents(&self, holder: &Holder) -> impl Iterator<Item = Extent> {
        let rows = holder.notes.iter().flat_map(|notes| &notes.rows);
        rows.filter(|row| row.kind == self.kind && (self.counts_asks || !row.only_asked))
            .map(|row| (row.at, row.bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::Row;
    use super::*;

    #[test]
    fn each_byte_of_a_file_counts_once_however_the_ranges_overlap() {
        let mut random = fastrand::Rng::with_seed(17);
        for _ in 0..500 {
            let mut bytes_held = std::collections::HashSet::new();
            let mut holder = |slot| {
                let (file, offset, bytes) =
                    ((0, random.u64(1..3)), random.u64(..20), random.u64(..12));
                bytes_held.extend((offset..offset + bytes).map(|byte| (file, byte)));
                let at = InFile { file, offset };
                let rows = vec![Row {
                    kind: Kind::Pinned,
                    at,
                    bytes,
                    only_asked: false,
                }];
                let entry = Entry {
                    private: [100, 0, 0],
                    shared: [bytes, 0],
                    ..Entry::default()
                };
                Holder::new(
                    slot,
                    entry,
                    Some(Notes {
                        rows,
                        ..Notes::default()
                    }),
                )
            };
            let holders = Vec::from_iter((0..5).map(&mut holder));
            let total = Census::of(&holders, Kind::Pinned).total(Scope::Machine);
            assert_eq!(total, 500 + bytes_held.len() as u64);
        }
    }
}
