//! The option structs, and their translation. Zero is every field's default.

use std::ffi::{c_char, c_void};
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::time::Duration;

use hostpin::{AllocOptions, Numa, PinOptions, Policy, PoolOptions, Tag};

use crate::args::{self, Context, Prefixed};
use crate::status::{Failure, HOSTPIN_ERROR_UNSUPPORTED, Result, enter, hostpin_status};

/// What happens when memory cannot be pinned.
pub type hostpin_policy = u32;
/// Whatever the pool or the settings say.
pub const HOSTPIN_POLICY_DEFAULT: hostpin_policy = 0;
/// The call fails.
pub const HOSTPIN_POLICY_REQUIRE: hostpin_policy = 1;
/// The memory is pageable. This is counted, and draws one warning.
pub const HOSTPIN_POLICY_PREFER: hostpin_policy = 2;
/// Nothing is pinned, even where it could be.
pub const HOSTPIN_POLICY_NEVER: hostpin_policy = 3;

/// A yes or no that may be left open.
pub type hostpin_switch = u32;
/// Whatever the setting of that name says, or else no.
pub const HOSTPIN_DEFAULT: hostpin_switch = 0;
/// Yes. It equals `true`.
pub const HOSTPIN_ON: hostpin_switch = 1;
/// No.
pub const HOSTPIN_OFF: hostpin_switch = 2;

/// A label under which memory is counted in the statistics. 0 is `untagged`.
pub type hostpin_tag = u32;

/// Told, on the pinning thread and every few MiB, how far the work has come. Returning `false`
/// undoes it all. A background region keeps what it has pinned. A region that is pinned in the
/// background or grows calls it later too, even after `hostpin_region_release`. So keep its context
/// until `hostpin_region_close` succeeds, or `hostpin_region_wait_ready` returns after the last growth.
pub type hostpin_progress_callback = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        total: usize,
        faulted_in: usize,
        registered: usize,
    ) -> bool,
>;

/// How one block is allocated.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_alloc_options {
    /// The size of this struct.
    pub size: usize,
    /// A power of two that its address is a multiple of. Any block's is a multiple of 64.
    pub align: usize,
    /// Fills it with zeros. Otherwise it holds whatever its last user left.
    pub zeroed: hostpin_switch,
    /// What it is counted under.
    pub tag: hostpin_tag,
    /// What happens if it cannot be pinned.
    pub policy: hostpin_policy,
    /// At a limit, how many milliseconds to wait for memory before the policy decides.
    pub wait_ms: u32,
}

/// How a separate pool behaves.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_pool_options {
    /// The size of this struct.
    pub size: usize,
    /// Its name in the statistics.
    pub name: *const c_char,
    /// Where its memory goes: `device`, `off`, `interleave`, or a NUMA node's number.
    pub numa: *const c_char,
    /// A longer block is released when it is freed, instead of being kept for reuse.
    pub max_cached: u64,
    /// What happens when it cannot pin.
    pub policy: hostpin_policy,
    /// Asks for transparent huge pages.
    pub huge_pages: hostpin_switch,
    /// Makes a forked child see zeros in place of its memory, which keeps forking cheap.
    pub wipe_on_fork: hostpin_switch,
    /// Takes its memory from the vendor's pinned allocator, where there is one.
    pub vendor_alloc: hostpin_switch,
    /// The most that it has pinned at once, or 0 for no cap but the budget.
    pub max_pinned: u64,
    /// Makes a forked child share the memory that a device's driver pins, so that forking copies
    /// nothing.
    pub share_on_fork: hostpin_switch,
    /// Must be 0.
    pub reserved: u32,
}

/// How a region or a registration is pinned.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_pin_options {
    /// The size of this struct.
    pub size: usize,
    /// Registers at most this much in a call. Only hostpin's copies may cross a chunk's border.
    pub chunk: usize,
    /// Puts chunk borders only at multiples of this from the start.
    pub record: usize,
    /// Where new memory goes: `device`, `off`, `interleave`, or a NUMA node's number.
    pub numa: *const c_char,
    /// Follows the work, and may cancel it.
    pub progress: hostpin_progress_callback,
    /// What `progress` is given.
    pub progress_context: *mut c_void,
    /// What happens if it cannot be pinned.
    pub policy: hostpin_policy,
    /// What it is counted under.
    pub tag: hostpin_tag,
    /// Gives each chunk a device address. A failure to pin is then an error under any policy.
    pub mapped: hostpin_switch,
    /// Says that the device only reads it.
    pub read_only: hostpin_switch,
    /// Asks for transparent huge pages.
    pub huge_pages: hostpin_switch,
    /// Makes a forked child see zeros in place of new private memory.
    pub wipe_on_fork: hostpin_switch,
    /// Makes a forked child share new memory that a device's driver pins, so that forking copies
    /// nothing.
    pub share_on_fork: hostpin_switch,
    /// Leaves new memory out of core dumps.
    pub dont_dump: hostpin_switch,
    /// Takes an anonymous region from the vendor's pinned allocator, whatever the setting says.
    pub vendor_alloc: hostpin_switch,
    /// Returns a new region as soon as it is charged, and pins it from the front on another thread.
    pub background: hostpin_switch,
    /// Keeps addresses for a new region to grow to this length.
    pub max_size: usize,
    /// Takes an anonymous or memfd region from the kernel's reserve of huge pages of this size.
    pub huge_page_size: usize,
    /// Pins only these parts of a new region. Copies elsewhere in it are staged.
    pub only: *const hostpin_range,
    /// How many parts `only` has.
    pub only_count: usize,
}

/// Some of a region's bytes. This struct will never grow.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct hostpin_range {
    /// Where they begin in the region.
    pub offset: usize,
    /// How many they are.
    pub len: usize,
}

// SAFETY: it begins with its size, and its fields are plain numbers that leave no gap.
unsafe impl Prefixed for hostpin_alloc_options {}
// SAFETY: as above, with raw pointers.
unsafe impl Prefixed for hostpin_pool_options {}
// SAFETY: as above, with a function pointer that may be null.
unsafe impl Prefixed for hostpin_pin_options {}

/// As many as the library allows. Read without a lock.
static TAGS: [OnceLock<Tag>; 1024] = [const { OnceLock::new() }; 1024];

/// Gives the tag called `name`, the same each time. A process may have 1024, of up to 256 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_tag_named(
    name: *const c_char,
    tag: *mut hostpin_tag,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let (name, out) = unsafe { (args::text(name, "name")?, args::place(tag, "tag")?) };
        let wanted = Tag::new(name)?;
        TAGS[0].get_or_init(Tag::default);
        let number = TAGS
            .iter()
            .position(|slot| *slot.get_or_init(|| wanted) == wanted);
        out.write(number.ok_or_else(|| Failure::invalid("there are too many tags"))? as u32);
        Ok(())
    })
}

#[inline]
fn tag(number: hostpin_tag) -> Result<Tag> {
    let known = match number {
        0 => Some(Tag::default()),
        _ => TAGS.get(number as usize).and_then(OnceLock::get).copied(),
    };
    known.ok_or_else(|| Failure::invalid(format_args!("hostpin_tag_named made no tag {number}")))
}

#[inline]
fn policy(number: hostpin_policy) -> Result<Option<Policy>> {
    match number {
        HOSTPIN_POLICY_DEFAULT => Ok(None),
        HOSTPIN_POLICY_REQUIRE => Ok(Some(Policy::Require)),
        HOSTPIN_POLICY_PREFER => Ok(Some(Policy::Prefer)),
        HOSTPIN_POLICY_NEVER => Ok(Some(Policy::Never)),
        _ => Err(Failure::invalid(format_args!(
            "{number} is no hostpin_policy"
        ))),
    }
}

#[inline]
pub(crate) fn switch(number: hostpin_switch, name: &str) -> Result<Option<bool>> {
    match number {
        HOSTPIN_DEFAULT => Ok(None),
        HOSTPIN_ON | HOSTPIN_OFF => Ok(Some(number == HOSTPIN_ON)),
        _ => Err(Failure::invalid(format_args!(
            "`{name}` is {number}, which is no hostpin_switch"
        ))),
    }
}

unsafe fn numa(text: *const c_char) -> Result<Option<Numa>> {
    // SAFETY: the crate's contract.
    let text = unsafe { args::optional_text(text, "numa") }?;
    Ok(text.map(str::parse).transpose()?)
}

fn unless_zero<T: Default + PartialEq>(number: T) -> Option<T> {
    (number != T::default()).then_some(number)
}

/// Calls a builder's method only for a field that is set.
trait Set: Sized {
    #[inline]
    fn set<T>(self, value: Option<T>, method: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => method(self, value),
            None => self,
        }
    }
}

impl Set for AllocOptions {}
impl Set for PoolOptions {}
impl Set for PinOptions {}

#[inline]
pub(crate) unsafe fn alloc_options(given: *const hostpin_alloc_options) -> Result<AllocOptions> {
    if given.is_null() {
        return Ok(AllocOptions::default());
    }
    // SAFETY: the crate's contract.
    let given = unsafe { args::read(given, "options") }?;
    Ok(AllocOptions::default()
        .tag(tag(given.tag)?)
        .wait(Duration::from_millis(given.wait_ms.into()))
        .set(unless_zero(given.align), AllocOptions::align)
        .set(switch(given.zeroed, "zeroed")?, AllocOptions::zeroed)
        .set(policy(given.policy)?, AllocOptions::policy))
}

pub(crate) unsafe fn pool_options(given: *const hostpin_pool_options) -> Result<PoolOptions> {
    // SAFETY: the crate's contract.
    let given = unsafe { args::read(given, "options") }?;
    // SAFETY: the crate's contract.
    let (name, numa) = unsafe { (args::optional_text(given.name, "name")?, numa(given.numa)?) };
    if given.reserved != 0 {
        return Err(Failure::new(
            HOSTPIN_ERROR_UNSUPPORTED,
            "`reserved` is not 0",
        ));
    }
    Ok(PoolOptions::default()
        .set(
            switch(given.share_on_fork, "share_on_fork")?,
            PoolOptions::share_on_fork,
        )
        .set(name, PoolOptions::name)
        .set(numa, PoolOptions::numa)
        .set(unless_zero(given.max_cached), PoolOptions::max_cached)
        .set(unless_zero(given.max_pinned), PoolOptions::max_pinned)
        .set(policy(given.policy)?, PoolOptions::policy)
        .set(
            switch(given.huge_pages, "huge_pages")?,
            PoolOptions::huge_pages,
        )
        .set(
            switch(given.wipe_on_fork, "wipe_on_fork")?,
            PoolOptions::wipe_on_fork,
        )
        .set(
            switch(given.vendor_alloc, "vendor_alloc")?,
            PoolOptions::vendor_alloc,
        ))
}

pub(crate) unsafe fn pin_options(given: *const hostpin_pin_options) -> Result<PinOptions> {
    // SAFETY: the crate's contract.
    let given = unsafe { args::read(given, "options") }?;
    // SAFETY: the crate's contract.
    let numa = unsafe { numa(given.numa) }?;
    let context = Context::new(given.progress_context);
    let only = match (given.only.is_null(), given.only_count) {
        (true, 0) => None,
        (true, _) => return Err(args::null("only")),
        // SAFETY: the crate's contract.
        (false, count) => Some(unsafe { std::slice::from_raw_parts(given.only, count) }),
    };
    let offsets = |it: &hostpin_range| it.offset..it.offset.saturating_add(it.len);
    Ok(PinOptions::default()
        .set(
            only.map(|parts| parts.iter().map(offsets)),
            PinOptions::only,
        )
        .set(unless_zero(given.max_size), PinOptions::max_size)
        .set(
            unless_zero(given.huge_page_size),
            PinOptions::huge_page_size,
        )
        .set(
            switch(given.share_on_fork, "share_on_fork")?,
            PinOptions::share_on_fork,
        )
        .set(switch(given.dont_dump, "dont_dump")?, PinOptions::dont_dump)
        .set(
            switch(given.vendor_alloc, "vendor_alloc")?,
            PinOptions::vendor_alloc,
        )
        .set(
            switch(given.background, "background")?,
            PinOptions::background,
        )
        .tag(tag(given.tag)?)
        .set(numa, PinOptions::numa)
        .set(unless_zero(given.chunk), PinOptions::chunk)
        .set(unless_zero(given.record), PinOptions::record)
        .set(policy(given.policy)?, PinOptions::policy)
        .set(switch(given.mapped, "mapped")?, PinOptions::mapped)
        .set(switch(given.read_only, "read_only")?, PinOptions::read_only)
        .set(
            switch(given.huge_pages, "huge_pages")?,
            PinOptions::huge_pages,
        )
        .set(
            switch(given.wipe_on_fork, "wipe_on_fork")?,
            PinOptions::wipe_on_fork,
        )
        .set(given.progress, |options, callback| {
            options.progress(move |done| {
                // SAFETY: the caller gave the two together, for as long as it may be called.
                match unsafe {
                    callback(context.get(), done.total, done.faulted_in, done.registered)
                } {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            })
        }))
}
