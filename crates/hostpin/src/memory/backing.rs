//! What a region is made of, and how each kind is opened and mapped. No page is touched here.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::named::{self, Name};
use crate::base::os::mapping::{Mapping, READ_WRITE};
use crate::base::os::placement::{OnFork, Placement};
use crate::base::os::populate::Fill;
use crate::base::os::shared_pages::{SharedFile, reserve_error};
use crate::base::os::{round_up, size};
use crate::base::system::{System, page_size};
use crate::base::{Config, Error, Result};
use crate::driver::Device;
use crate::pin::{Fresh, Pages, PinOptions, Source, pressure};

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
    /// [`unlink_shared`](crate::unlink_shared).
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
    /// The same as [`Shared`](Self::Shared), but it is freed once its last user has gone. If that
    /// one was killed, the next process of the same user to open any shared memory frees it.
    Transient {
        /// Its name in `/dev/shm`.
        name: String,
        /// How much of it to map. If it is in use, it must be at least this long.
        len: usize,
    },
}

/// The file behind a region.
pub(super) struct OpenFile {
    pub(super) file: File,
    /// This is dropped after the file, which would otherwise count as a user of the name.
    pub(super) name: Option<Name>,
    pub(super) writable: bool,
    system: FileSystem,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum FileSystem {
    Disk,
    Memory,
    /// Explicit huge pages of this size.
    HugePages(usize),
}

/// What lies behind a region's addresses. Each region and its record share one.
pub(super) enum Behind {
    Anonymous(Source<'static>),
    /// A file, and the address of its first byte.
    File(OpenFile, usize),
}

impl Behind {
    pub(super) fn file(&self) -> Option<&OpenFile> {
        match self {
            Self::File(file, _) => Some(file),
            Self::Anonymous(_) => None,
        }
    }
}

impl Pages for Behind {
    fn source(&self) -> Source<'_> {
        let (open, start) = match self {
            Self::Anonymous(source) => return *source,
            Self::File(open, start) => (open, *start),
        };
        let (fd, writable) = (open.file.as_fd(), open.writable);
        let fill = match open.system {
            FileSystem::Memory if writable => Fill::Reserve(SharedFile { fd, start }),
            FileSystem::HugePages(_) if writable => Fill::Fresh,
            _ => Fill::Read,
        };
        Source::Shared { fill, writable }
    }
}

/// A backing, mapped. If it may grow, none of its pages can be reached yet.
pub(super) struct Opened {
    /// `None` if it has no bytes, and never will have.
    pub(super) mapping: Option<Mapping>,
    pub(super) len: usize,
    pub(super) behind: Behind,
}

/// Opens backings for one device, with one set of options.
pub(super) struct Opener<'a> {
    pub(super) device: &'static Device,
    pub(super) options: &'a PinOptions,
    pub(super) config: &'a Config,
    /// What was asked for and not had.
    pub(super) notes: Vec<String>,
}

impl Opener<'_> {
    /// Maps `backing` from the kernel's reserve of explicit huge pages, if that is asked for and
    /// can be had.
    pub(super) fn explicit_huge_pages(&mut self, backing: &Backing) -> Result<Option<Opened>> {
        let (system, asked) = (System::of(self.config), self.options.huge_page_size);
        let len = match (backing, asked) {
            (Backing::HugePages(len), _)
            | (Backing::Anonymous(len) | Backing::Memfd(len), Some(_)) => *len,
            (_, None) => return Ok(None),
            _ => {
                return Err(Error::invalid(
                    "huge_page_size applies only to anonymous and memfd regions",
                ));
            }
        };
        if self.options.max_size.is_some() {
            let message = "explicit huge pages are set aside at once, so they take no max_size";
            return Err(Error::invalid(message));
        }
        if let Some(bytes) = asked.filter(|&it| !it.is_power_of_two() || it <= page_size()) {
            return Err(Error::invalid(format!(
                "{bytes} bytes cannot be a huge page"
            )));
        }
        if len == 0 {
            return Ok(None);
        }
        let page = asked.or_else(|| Some(system.explicit_huge_pages()?.size as usize));
        let page = page.filter(|&page| page >= self.device.unit());
        let why = match page.and_then(|page| Some((page, system.free_huge_pages(page as u64)?))) {
            None if asked.is_some() => "the kernel has none of that size".to_owned(),
            None => "the kernel has none".to_owned(),
            Some((page, free)) => {
                let opened = match backing {
                    Backing::Memfd(_) => self.memfd(len, Some(page)),
                    _ => self.huge(len, page),
                };
                let Err(error) = opened else {
                    return opened.map(Some);
                };
                let cure = match asked {
                    Some(_) => format!(
                        "nr_hugepages in /sys/kernel/mm/hugepages/hugepages-{}kB",
                        page >> 10
                    ),
                    None => "vm.nr_hugepages".to_owned(),
                };
                let needed = len.div_ceil(page);
                format!("{needed} are needed and {free} are free ({error}); raise {cure}")
            }
        };
        let note = format!("ordinary memory stands in for explicit huge pages: {why}");
        log::warn!("{note}");
        self.notes.push(note);
        Ok(None)
    }

    /// Maps `backing` in ordinary pages.
    pub(super) fn open(&mut self, backing: Backing) -> Result<Opened> {
        match backing {
            Backing::Anonymous(len) | Backing::HugePages(len) => self.anonymous(len),
            Backing::Memfd(len) => self.memfd(len, None),
            Backing::Shared { name, len } => self.named(&name, len, named::lasting),
            Backing::Transient { name, len } => self.named(&name, len, named::transient),
            Backing::File { path, writable } => {
                (self.at(&path, writable)).map_err(|error| error.context(path.display()))
            }
            Backing::Fd(fd) => self.whole(fd.into()),
        }
    }

    /// How many bytes to map for a region of `len`, and with what access.
    fn extent(&self, len: usize, writable: bool) -> Result<(usize, ProtFlags)> {
        match self.options.max_size {
            Some(most) if most < len => Err(Error::invalid(format!(
                "max_size is {most} bytes, and the region has {len} already"
            ))),
            Some(most) => Ok((most, ProtFlags::empty())),
            None if writable => Ok((len, READ_WRITE)),
            None => Ok((len, ProtFlags::READ)),
        }
    }

    fn place(&mut self, mapping: &Mapping, on_fork: OnFork, is_explicit: bool) {
        let placement = self.options.placement(self.device, self.config, on_fork);
        let huge_pages = placement.huge_pages.filter(|_| !is_explicit);
        self.notes.extend(mapping.place(&Placement {
            huge_pages,
            ..placement
        }));
    }

    fn anonymous(&mut self, len: usize) -> Result<Opened> {
        let (device, options, (extent, access)) =
            (self.device, self.options, self.extent(len, true)?);
        let fresh = Fresh {
            device,
            len: extent,
            align: 1,
            options,
        };
        let on_fork = fresh.settled_on_fork(self.config, false);
        let map = || pressure::retrying(|| fresh.map(access, on_fork, self.config));
        let (mapping, notes) = (extent > 0).then(map).transpose()?.unzip();
        self.notes.extend(notes.into_iter().flatten());
        let behind = Behind::Anonymous(Source::Fresh(on_fork));
        Ok(Opened {
            mapping,
            len,
            behind,
        })
    }

    fn huge(&mut self, len: usize, page: usize) -> Result<Opened> {
        let (device, options) = (self.device, self.options);
        let on_fork = Fresh {
            device,
            len,
            align: 1,
            options,
        }
        .settled_on_fork(self.config, true);
        let mapping = Mapping::huge(len, page, on_fork == OnFork::Share)?;
        self.place(&mapping, on_fork, true);
        let (mapping, behind) = (Some(mapping), Behind::Anonymous(Source::Reserved(on_fork)));
        Ok(Opened {
            mapping,
            len,
            behind,
        })
    }

    fn memfd(&mut self, len: usize, huge_page: Option<usize>) -> Result<Opened> {
        named::sweep();
        let file_len = round_up(len, huge_page.unwrap_or(1))?;
        let huge = huge_page.map_or(0, |page| {
            libc::MFD_HUGETLB | page.ilog2() << libc::MFD_HUGE_SHIFT
        });
        let flags =
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | MemfdFlags::from_bits_retain(huge);
        let fd =
            fs::memfd_create("hostpin", flags).map_err(|why| Error::os("memfd_create", why))?;
        fs::ftruncate(&fd, file_len as u64).map_err(|why| Error::os("ftruncate", why))?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK)
            .map_err(|why| Error::os("sealing a memfd", why))?;
        let system = huge_page.map_or(FileSystem::Memory, FileSystem::HugePages);
        self.map(
            OpenFile {
                file: fd.into(),
                name: None,
                writable: true,
                system,
            },
            len,
        )
    }

    fn named(
        &mut self,
        name: &str,
        len: usize,
        open: fn(&str) -> Result<(File, Name)>,
    ) -> Result<Opened> {
        round_up(len, 1)?;
        let (file, owned) = open(name)?;
        let open = OpenFile {
            file,
            name: Some(owned),
            writable: true,
            system: FileSystem::Memory,
        };
        match length_of(&open.file)? {
            // Its creator may not have got this far.
            0 => open.lengthen(len)?,
            has if has < len => {
                let (has, len) = (size(has), size(len));
                return Err(Error::invalid(format!(
                    "shared memory {name:?} exists with {has}, not {len}"
                )));
            }
            _ => {}
        }
        self.map(open, len)
    }

    fn at(&mut self, path: &Path, writable: bool) -> Result<Opened> {
        // Without `NONBLOCK`, opening a pipe would wait for a writer before it could be refused.
        let access = if writable {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        };
        let fd = fs::open(
            path,
            access | OFlags::CLOEXEC | OFlags::NONBLOCK,
            Mode::empty(),
        );
        self.whole(fd.map_err(|why| Error::os("open", why))?.into())
    }

    fn whole(&mut self, file: File) -> Result<Opened> {
        let len = length_of(&file)?;
        let mode = fs::fcntl_getfl(&file).map_err(|why| Error::os("fcntl", why))?;
        let writable = mode & OFlags::ACCMODE == OFlags::RDWR;
        let system = match fs::fstatfs(&file).map(|it| (it.f_type as u32, it.f_bsize as usize)) {
            Ok((kind, _)) if kind == libc::TMPFS_MAGIC as u32 => FileSystem::Memory,
            Ok((kind, page)) if kind == libc::HUGETLBFS_MAGIC as u32 => FileSystem::HugePages(page),
            _ => FileSystem::Disk,
        };
        let open = OpenFile {
            file,
            name: None,
            writable,
            system,
        };
        open.lengthen(len)?;
        self.map(open, len)
    }

    fn map(&mut self, open: OpenFile, len: usize) -> Result<Opened> {
        let ((extent, access), unit) = (self.extent(len, open.writable)?, self.device.unit());
        let fd = open.file.as_fd();
        let map = || match open.system {
            FileSystem::HugePages(page) => Mapping::file(fd, round_up(extent, page)?, access),
            FileSystem::Disk if unit == page_size() => Mapping::file(fd, extent, access),
            // Huge pages need an aligned address. Private memory fills the rest of the last unit.
            _ => {
                let padding = if unit > page_size() {
                    READ_WRITE
                } else {
                    ProtFlags::empty()
                };
                let padding = if access.is_empty() { access } else { padding };
                let whole = Mapping::aligned(round_up(extent, unit)?, unit, padding)?;
                whole.into_shared(Some(fd), extent, access)
            }
        };
        let mapping = (extent > 0).then(|| pressure::retrying(map)).transpose()?;
        let is_explicit = matches!(open.system, FileSystem::HugePages(_));
        mapping
            .iter()
            .for_each(|it| self.place(it, OnFork::Share, is_explicit));
        let behind = Behind::File(open, mapping.as_ref().map_or(0, |it| it.range().start()));
        Ok(Opened {
            mapping,
            len,
            behind,
        })
    }
}

impl OpenFile {
    /// Makes it at least `len` bytes long. It never shortens it, whatever other processes do.
    pub(super) fn lengthen(&self, len: usize) -> Result<()> {
        let (file, has) = (&self.file, length_of(&self.file)?);
        match (self.system, has < len) {
            (_, true) if !self.writable => Err(Error::invalid(format!(
                "the file is read-only, and has only {has} bytes"
            ))),
            // A write into a hole on a full disk would be a SIGBUS.
            (FileSystem::Disk, is_short) if self.writable && len > 0 => {
                let mode = if is_short {
                    FallocateFlags::empty()
                } else {
                    FallocateFlags::KEEP_SIZE
                };
                match fs::fallocate(file, mode, 0, len as u64) {
                    Err(why) if is_short || matches!(why, Errno::NOSPC | Errno::DQUOT) => Err(
                        Error::os(format_args!("cannot reserve {}: fallocate", size(len)), why),
                    ),
                    _ => Ok(()),
                }
            }
            (_, true) => fs::fallocate(file, FallocateFlags::empty(), len as u64 - 1, 1)
                .map_err(|why| reserve_error(len, why)),
            _ => Ok(()),
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.name
            .iter()
            .for_each(|name| name.before_closing(&self.file));
    }
}

fn length_of(file: &File) -> Result<usize> {
    let metadata = file.metadata().map_err(|why| Error::os("fstat", why))?;
    match metadata.is_file() {
        true => Ok(metadata.len() as usize),
        false => Err(Error::invalid("only a regular file can be mapped")),
    }
}
