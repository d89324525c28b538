//! Names for who holds memory.

use std::fmt;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::base::process;
use crate::base::{Error, Result};

const MAX_TAGS: usize = 1024;
const MAX_LEN: usize = 256;

/// Read without a lock, so that a forked child can still print a tag.
static NAMES: [OnceLock<Box<str>>; MAX_TAGS] = [const { OnceLock::new() }; MAX_TAGS];
static NAMING: Mutex<()> = Mutex::new(());

/// A label under which memory is counted in the statistics. Make it once and copy it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub struct Tag(u16);

impl Tag {
    /// The tag called `name`. A process may have 1024 tags, of up to 256 bytes each.
    pub fn new(name: &str) -> Result<Self> {
        process::check()?;
        if name.len() > MAX_LEN {
            return Err(Error::invalid(format!(
                "a tag may be at most {MAX_LEN} bytes long"
            )));
        }
        if name == Self::default().name() {
            return Ok(Self::default());
        }
        let _naming = NAMING.lock();
        let mut free_or_same =
            (1..MAX_TAGS).filter(|&index| **NAMES[index].get_or_init(|| name.into()) == *name);
        let full = || {
            Error::invalid(format!(
                "cannot add tag {name:?}: there are {MAX_TAGS} already"
            ))
        };
        free_or_same.next().map(Self::from_index).ok_or_else(full)
    }

    /// Its name. The default tag is `untagged`.
    pub fn name(self) -> &'static str {
        NAMES[self.index()].get().map_or("untagged", |name| name)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn from_index(index: usize) -> Self {
        Self(index as u16)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tag").field(&self.name()).finish()
    }
}
