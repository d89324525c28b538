//! What a region is made of, and how each kind is opened and mapped. No page is touched here.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::shm;

use crate::base::os::mapping::Mapping;
use crate::base::os::populate::{Fill, reserve_error};
use crate::base::os::{round_up, size};
use crate::base::system::System;
use crate::base::{Config, Error, Result};
use crate::driver::Device;
use crate::pin::Source;
use crate::pin::pressure;

/// What a [`Region`](crate::Region) is made of. Lengths are in bytes, and new memory holds zeros.
#[derive(Debug)]
#[non_exhaustive]
pub enum Backing {
    /// Private memory.
    Anonymous(usize),
    /// Private memory from the kernel's reserve of explicit huge pages. If that is too small, it
    /// is anonymous memory, with a [note](crate::Region::notes).
    HugePages(usize),
    /// New shared memory with no name, sealed against shrinking. Other processes reach it through
    /// its [descriptor](crate::Region::fd).
    Memfd(usize),
    /// POSIX shared memory, created by whichever process comes first. It outlives them all, until
    /// [`unlink_shared`].
    Shared {
        /// Its name in `/dev/shm`.
        name: String,
        /// How much of it to map. If it exists, it must be at least this long.
        len: usize,
    },
    /// A whole file, mapped shared. It must not be shortened meanwhile.
    File {
        /// Where it is.
        path: PathBuf,
        /// Whether writes are allowed. They reach the file.
        writable: bool,
    },
    /// The whole of an open file, such as another process's memfd. It is writable if the
    /// descriptor is.
    Fd(OwnedFd),
}

/// A backing, mapped.
#[derive(Default)]
pub(super) struct Opened {
    /// `None` if it has no bytes.
    pub(super) mapping: Option<Mapping>,
    pub(super) len: usize,
    pub(super) file: Option<File>,
    pub(super) writable: bool,
    pub(super) notes: Vec<String>,
    /// Shared memory that did not exist before, and so is removed if the region fails.
    pub(super) created: Option<String>,
    reserve: bool,
    from_huge_pages: bool,
}

impl Opened {
    pub(super) fn new(backing: Backing, device: &Device, config: &Config) -> Result<Self> {
        match backing {
            Backing::Anonymous(len) => Self::anonymous(device, len),
            Backing::HugePages(len) => Self::huge(device, len, config),
            Backing::Memfd(len) => Self::memfd(device, len),
            Backing::Shared { name, len } => Self::named(device, &name, len),
            Backing::File { path, writable } => {
                Self::at(device, &path, writable).map_err(|error| error.context(path.display()))
            }
            Backing::Fd(fd) => Self::whole(device, fd.into()),
        }
    }

    pub(super) fn source(&self) -> Source<'_> {
        match &self.file {
            Some(file) if self.reserve => Source::Shared {
                fill: Fill::Reserve(file.as_fd()),
                writable: true,
            },
            Some(_) => Source::Shared {
                fill: Fill::Read,
                writable: self.writable,
            },
            None if self.from_huge_pages => Source::Reserved,
            None => Source::Fresh,
        }
    }

    fn anonymous(device: &Device, len: usize) -> Result<Self> {
        let map = || pressure::retrying(|| device.map(len, 1));
        let mapping = (len > 0).then(map).transpose()?;
        Ok(Self {
            mapping,
            len,
            writable: true,
            ..Self::default()
        })
    }

    fn huge(device: &Device, len: usize, config: &Config) -> Result<Self> {
        if len == 0 {
            return Self::anonymous(device, 0);
        }
        let pages = System::of(config).explicit_huge_pages();
        let why = match pages.filter(|pages| pages.size as usize >= device.unit()) {
            None => "the kernel has none".to_owned(),
            Some(pages) => match Mapping::huge(len, pages.size as usize) {
                Ok(mapping) => {
                    return Ok(Self {
                        mapping: Some(mapping),
                        len,
                        writable: true,
                        from_huge_pages: true,
                        ..Self::default()
                    });
                }
                Err(error) => {
                    let (needed, free) = (len.div_ceil(pages.size as usize), pages.free);
                    format!(
                        "{needed} are needed and {free} are free ({error}); raise vm.nr_hugepages"
                    )
                }
            },
        };
        let note = format!("ordinary memory stands in for explicit huge pages: {why}");
        log::warn!("{note}");
        Ok(Self {
            notes: vec![note],
            ..Self::anonymous(device, len)?
        })
    }

    fn memfd(device: &Device, len: usize) -> Result<Self> {
        round_up(len, 1)?;
        let fd = fs::memfd_create("hostpin", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(|why| Error::os("memfd_create", why))?;
        fs::ftruncate(&fd, len as u64).map_err(|why| Error::os("ftruncate", why))?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK)
            .map_err(|why| Error::os("sealing a memfd", why))?;
        Self::map(device, fd.into(), len, true, true)
    }

    fn named(device: &Device, name: &str, len: usize) -> Result<Self> {
        round_up(len, 1)?;
        let open = |flags| shm::open(name, shm::OFlags::RDWR | flags, Mode::RUSR | Mode::WUSR);
        let (fd, created) = match open(shm::OFlags::CREATE | shm::OFlags::EXCL) {
            Err(Errno::EXIST) => (open(shm::OFlags::empty()), false),
            first => (first, true),
        };
        let file = File::from(fd.map_err(|why| shm_error("open", name, why))?);
        let opened = length_of(&file).and_then(|has| match has {
            // Its creator may not have got this far. Unlike `ftruncate`, this never shortens it.
            0 if len > 0 => fs::fallocate(&file, FallocateFlags::empty(), len as u64 - 1, 1)
                .map_err(|why| reserve_error(len, why)),
            _ if has < len => Err(Error::invalid(format!(
                "shared memory {name:?} exists with {}, not {}",
                size(has),
                size(len)
            ))),
            _ => Ok(()),
        });
        match opened.and_then(|()| Self::map(device, file, len, true, true)) {
            Ok(opened) => Ok(Self {
                created: created.then(|| name.to_owned()),
                ..opened
            }),
            Err(error) => {
                if created {
                    let _ = unlink_shared(name);
                }
                Err(error)
            }
        }
    }

    fn at(device: &Device, path: &Path, writable: bool) -> Result<Self> {
        // Without `NONBLOCK`, opening a pipe would wait for a writer before it could be refused.
        let flags = if writable {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        } | OFlags::CLOEXEC
            | OFlags::NONBLOCK;
        Self::whole(
            device,
            fs::open(path, flags, Mode::empty())
                .map_err(|why| Error::os("open", why))?
                .into(),
        )
    }

    fn whole(device: &Device, file: File) -> Result<Self> {
        let len = length_of(&file)?;
        let mode = fs::fcntl_getfl(&file).map_err(|why| Error::os("fcntl", why))?;
        let writable = mode & OFlags::ACCMODE == OFlags::RDWR;
        let in_memory =
            fs::fstatfs(&file).is_ok_and(|system| system.f_type as u64 == libc::TMPFS_MAGIC as u64);
        // A write into a hole on a full disk would be a SIGBUS.
        if writable
            && !in_memory
            && len > 0
            && let Err(why @ (Errno::NOSPC | Errno::DQUOT)) =
                fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len as u64)
        {
            return Err(Error::os(
                format_args!("cannot reserve {}: fallocate", size(len)),
                why,
            ));
        }
        Self::map(device, file, len, writable, writable && in_memory)
    }

    fn map(device: &Device, file: File, len: usize, writable: bool, reserve: bool) -> Result<Self> {
        let mapping = (len > 0)
            .then(|| {
                pressure::retrying(|| Mapping::shared(file.as_fd(), len, writable, device.unit()))
            })
            .transpose()?;
        Ok(Self {
            mapping,
            len,
            file: Some(file),
            writable,
            reserve,
            ..Self::default()
        })
    }
}

fn length_of(file: &File) -> Result<usize> {
    let metadata = file.metadata().map_err(|why| Error::os("fstat", why))?;
    match metadata.is_file() {
        true => Ok(metadata.len() as usize),
        false => Err(Error::invalid("only a regular file can be mapped")),
    }
}

/// Removes the name of POSIX shared memory. The memory goes when its last mapping does.
pub fn unlink_shared(name: &str) -> Result<()> {
    shm::unlink(name).map_err(|why| shm_error("unlink", name, why))
}

fn shm_error(verb: &str, name: &str, why: Errno) -> Error {
    match why {
        Errno::INVAL | Errno::NAMETOOLONG => Error::invalid(format!(
            "{name:?} cannot name shared memory: use up to 255 bytes, with no slash after the first"
        )),
        _ => Error::os(format_args!("cannot {verb} shared memory {name:?}"), why),
    }
}
