//! Phrases that make, pin, write and release memory.

use accelerator_api::{Advice, Capabilities as C, Location, RegisterFlags, Traits};

use super::{Theme, Writer};
use crate::buffer::{GIB, MIB};
use crate::programs::step::{Call, Kind, Span};

/// No script holds more managed memory than this, because much of it can hang a GPU.
const MOST_MANAGED: usize = 4 * MIB;

impl Writer {
    pub(super) fn allocate(&mut self, kind: Kind, len: usize) -> Span {
        self.last_buffer += 1;
        let (whole, pattern) = (Span::of(self.last_buffer, 0..len), self.pattern());
        self.emit(Call::Allocate(whole, kind, pattern));
        whole
    }

    pub(super) fn buffers(&self, wanted: impl Fn(Kind) -> bool) -> Vec<Span> {
        let buffers = self.model.buffers.values().filter(|it| wanted(it.kind));
        buffers.map(|it| it.whole).collect()
    }

    /// Some of `whole`, often at one of its ends.
    pub(super) fn part_of(&mut self, whole: Span, len: usize) -> Span {
        let (len, spare) = (len.min(whole.len), whole.len.saturating_sub(len));
        let skip = match self.rng.usize(..8) {
            0 | 1 => 0,
            2 => spare,
            3 | 4 => self.rng.usize(..=spare) / 64 * 64,
            _ => self.rng.usize(..=spare),
        };
        Span::of(whole.buffer, whole.start + skip..whole.start + skip + len)
    }

    fn any_part(&mut self, among: &[Span]) -> Option<Span> {
        let whole = self.pick(among)?;
        let len = if self.chance(30) {
            whole.len
        } else {
            self.size(whole.len)
        };
        Some(self.part_of(whole, len))
    }

    /// Whether `len` more bytes may be pinned. A range can reach into a page at either end.
    fn may_pin(&self, len: usize) -> bool {
        let cost = |len: usize| len + 2 * self.limits.unit;
        let pinned = self.model.pinned.iter().map(|(span, _)| cost(span.len));
        pinned.sum::<usize>() + cost(len) <= self.limits.pinned_bytes
    }

    fn flags(&mut self) -> RegisterFlags {
        let mut flags = RegisterFlags::empty();
        let portable = self.limits.info.traits.contains(Traits::PORTABLE);
        flags.set(RegisterFlags::PORTABLE, portable && self.chance(50));
        flags.set(
            RegisterFlags::MAPPED,
            self.claims(C::DEVICE_POINTERS) && self.chance(50),
        );
        flags
    }

    fn usual_len(&mut self) -> usize {
        match self.theme != Theme::Lengths && self.chance(10) {
            true => self.size(self.scale),
            false => self.scale + self.rng.usize(..=self.scale / 4),
        }
    }

    pub(super) fn add_host_buffer(&mut self) -> Option<()> {
        let len = self.usual_len();
        let managed = self.buffers(|kind| kind == Kind::Managed);
        let managed = managed.iter().fold(len, |total, it| total + it.len);
        if self.claims(C::MANAGED) && managed <= MOST_MANAGED && self.chance(20) {
            self.allocate(Kind::Managed, len);
        } else if self.claims(C::HOST_ALLOC) && self.may_pin(len) && self.chance(30) {
            let flags = self.flags();
            self.allocate(Kind::Pinned(flags), len);
        } else {
            let whole = self.allocate(
                Kind::Pageable,
                len.next_multiple_of(self.limits.info.alignment),
            );
            for _ in 0..self.rng.usize(1..=3) {
                self.register_in(whole);
            }
        }
        Some(())
    }

    pub(super) fn add_device_buffer(&mut self) -> Option<()> {
        self.claims(C::DEVICE_MEMORY).then_some(())?;
        let len = self.usual_len();
        let windows = match self.limits.largest.take() {
            None => vec![self.allocate(Kind::Device, len)],
            Some(end) => {
                // Each window is also used where it would lie if its offset lost its top bits.
                let buffer = self.allocate(Kind::Largest, end).buffer;
                let far = [
                    2 * GIB - len / 2,
                    4 * GIB - len / 2,
                    self.size(end),
                    end - len,
                ];
                let far = [far[self.rng.usize(..3)], far[3]];
                let near = far.map(|start| start % (2 * GIB));
                let starts = far
                    .into_iter()
                    .chain(near)
                    .filter(|start| start + len <= end);
                starts
                    .map(|start| Span::of(buffer, start..start + len))
                    .collect()
            }
        };
        for &window in &windows {
            self.fill(window);
        }
        self.windows.extend(windows);
        Some(())
    }

    /// The stretches of `whole` that are not pinned.
    pub(super) fn gaps(&self, whole: Span) -> Vec<Span> {
        let pinned = self
            .model
            .pinned
            .iter()
            .filter(|(it, _)| it.buffer == whole.buffer);
        let pinned: rangemap::RangeSet<_> = pinned.map(|(it, _)| it.range()).collect();
        (pinned
            .gaps(&whole.range())
            .map(|gap| Span::of(whole.buffer, gap)))
        .collect()
    }

    fn register_in(&mut self, whole: Span) -> Option<()> {
        let gap = self.pick(&self.gaps(whole))?;
        let (info, len) = (
            self.limits.info.clone(),
            self.rng.usize(gap.len / 4..=gap.len),
        );
        let len = if self.theme == Theme::Lengths || self.chance(30) {
            gap.len
        } else {
            len
        };
        let len = len.min(info.max_registration.unwrap_or(usize::MAX));
        let mut span = self.part_of(gap, (len - len % info.alignment).max(info.alignment));
        span.start -= span.start % info.alignment;
        let allowed = self.claims(C::REGISTER)
            && self.may_pin(span.len)
            && self.model.registrations().count() < self.limits.registrations
            && (gap == whole || !info.traits.contains(Traits::NO_SPLIT));
        allowed.then_some(())?;
        let mut flags = self.flags();
        // Protection is by pages, so a read-only range shares none with another.
        let whole_pages = (span.start | span.len).is_multiple_of(self.limits.unit);
        let read_only =
            self.claims(C::READ_ONLY) && self.theme != Theme::Lengths && self.chance(15);
        if read_only && !whole_pages {
            let unit = self.limits.unit;
            let pages = span.start.next_multiple_of(unit)..span.end() / unit * unit;
            span = (!pages.is_empty()).then(|| Span::of(span.buffer, pages))?;
        }
        flags.set(RegisterFlags::READ_ONLY, read_only);
        self.clear(span, true, None)?;
        self.emit(Call::Register(span, flags))
    }

    pub(super) fn register(&mut self) -> Option<()> {
        let whole = self.pick(&self.buffers(|kind| kind == Kind::Pageable))?;
        self.register_in(whole)
    }

    fn release(&mut self, registration: Span) -> Option<()> {
        self.clear(registration, true, None)?;
        self.emit(Call::Unregister(registration))
    }

    /// Unregisters a range, and often registers some of the same addresses again.
    pub(super) fn unregister(&mut self) -> Option<()> {
        let span = self.pick(&Vec::from_iter(self.model.registrations()))?;
        self.release(span)?;
        self.chance(70).then_some(())?;
        self.register_in(self.model.buffers[&span.buffer].whole)
    }

    /// Frees a buffer and makes another, or gives a pageable one new pages.
    pub(super) fn free(&mut self) -> Option<()> {
        let whole = self.pick(&self.buffers(|kind| kind != Kind::Largest))?;
        let (buffer, kind) = (whole.buffer, self.model.buffers[&whole.buffer].kind);
        for span in Vec::from_iter(self.model.registrations().filter(|it| it.buffer == buffer)) {
            self.release(span)?;
        }
        self.clear(whole, true, None)?;
        if kind.is_host() {
            self.emit(Call::Compare(buffer));
        }
        if kind == Kind::Pageable && self.chance(50) {
            let pattern = self.pattern();
            self.emit(Call::Remap(buffer, pattern));
            return self.register_in(whole);
        }
        self.emit(Call::Free(buffer))?;
        self.windows.retain(|window| window.buffer != buffer);
        match kind.is_host() {
            true => self.add_host_buffer(),
            false => self.add_device_buffer(),
        }
    }

    /// The host writes over bytes that queued work uses, as soon as it may.
    pub(super) fn overwrite(&mut self) -> Option<()> {
        let span = match self.pick_recent(&self.in_use(true)) {
            Some(span) => span,
            None => self.any_part(&self.buffers(Kind::is_host))?,
        };
        self.clear(span, true, None)?;
        let pattern = self.pattern();
        self.emit(Call::Write(span, pattern))
    }

    pub(super) fn ask_about_memory(&mut self) -> Option<()> {
        let mut spans = self.buffers(|kind| kind == Kind::Pageable);
        spans.extend(self.model.pinned.iter().map(|&(span, _)| span));
        let span = self.any_part(&spans)?;
        // Only a device that claims device pointers has mapped memory.
        self.emit(Call::DevicePointer(span));
        let byte = self.part_of(span, 1);
        self.claims(C::QUERY).then_some(())?;
        self.emit(Call::IsRegistered(byte))
    }

    fn managed_part(&mut self) -> Option<(Span, Location)> {
        let span = self.any_part(&self.buffers(|kind| kind == Kind::Managed))?;
        Some((span, self.pick(&[Location::Host, Location::Device])?))
    }

    pub(super) fn advise(&mut self) -> Option<()> {
        let (span, location) = self.managed_part()?;
        let advice = self.pick(&[
            Advice::SetReadMostly,
            Advice::UnsetReadMostly,
            Advice::SetPreferredLocation,
            Advice::UnsetPreferredLocation,
            Advice::SetAccessedBy,
            Advice::UnsetAccessedBy,
        ])?;
        self.emit(Call::Advise(span, advice, location))
    }

    pub(super) fn prefetch(&mut self) -> Option<()> {
        let ((span, to), stream) = (self.managed_part()?, self.any_stream()?);
        self.clear(span, true, Some(stream))?;
        self.emit(Call::Prefetch { stream, span, to })
    }
}
