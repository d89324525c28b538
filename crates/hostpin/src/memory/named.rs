//! Names in `/dev/shm`: opening them, and removing those that nobody needs.
//!
//! Transient memory has two links. One is in a folder of the user's own, and proves that hostpin made
//! the file. The other is the name that everyone sees. Each user has a shared lock, which the kernel
//! drops with the last descriptor or mapping that came from it, so a forked child counts and a killed
//! process does not. Whoever gets the exclusive lock may remove both links.
//!
//! Lasting memory is removed only by a creator that fails. It is marked as provisional until its
//! creator has succeeded or anyone else has attached.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io::{self, ErrorKind::AlreadyExists, ErrorKind::NotFound, ErrorKind::WouldBlock};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, statat, unlinkat};
use rustix::io::Errno;
use rustix::shm;

use crate::base::os::private_files::{open_at, open_folder};
use crate::base::{Error, ErrorKind, Result, process};

const SHM: &str = "/dev/shm";
/// The sticky bit, which means nothing else on a file.
const PROVISIONAL: u32 = 0o1000;
/// Others hold a file's exclusive lock for moments, unless they are stopped.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(500);

/// The inodes of the transient files that this process uses, once for each use. They are never opened
/// to be examined: closing any descriptor of a file drops all the process's `fcntl` locks on it.
static IN_USE: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// What is to be done about a name when its file is closed.
pub(super) enum Name {
    /// It is removed if it is still provisional, which this says it may be.
    Lasting(PathBuf, AtomicBool),
    /// It is removed if nobody else uses it. This has its inode, once it is open.
    Transient(String, Option<u64>),
}

impl Name {
    /// Notes that the region has been made.
    pub(super) fn confirm(&self, file: &File) {
        if matches!(self, Self::Lasting(_, is_new) if is_new.swap(false, Relaxed)) {
            let _ = clear_provisional(file);
        }
    }

    pub(super) fn before_closing(&self, file: &File) {
        if let Self::Lasting(path, is_new) = self
            && is_new.load(Relaxed)
            && process::is_running()
            && file.try_lock().is_ok()
        {
            if file.metadata().is_ok_and(|it| it.mode() & PROVISIONAL != 0) && is_only_opener(file)
            {
                unlink_if_same(path, file);
            }
            let _ = file.unlock();
        }
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        if let Self::Transient(name, inode) = self
            && process::is_running()
        {
            let mut in_use = IN_USE.lock();
            let ours = in_use.iter().position(|it| Some(*it) == *inode);
            ours.map(|index| in_use.swap_remove(index));
            drop(in_use);
            in_own_folder(|folder| remove_if_unused(folder, name.as_ref()));
        }
    }
}

/// Opens or makes memory that lasts until it is unlinked.
pub(super) fn lasting(name: &str) -> Result<(File, Name)> {
    let path = Path::new(SHM).join(checked(name)?);
    sweep();
    let mode = Mode::RUSR | Mode::WUSR | Mode::from_bits_retain(PROVISIONAL);
    let open = |flags| shm::open(name, shm::OFlags::RDWR | flags, mode).map(File::from);
    let (file, is_new) = retrying(name, || {
        let file = match open(shm::OFlags::CREATE | shm::OFlags::EXCL) {
            Err(Errno::EXIST) => open(shm::OFlags::empty())?,
            made => return Ok((made?, true)),
        };
        if file.metadata()?.mode() & PROVISIONAL != 0 {
            join(&file)?;
            // Another user's file keeps its mark, and is safe for as long as it is open here.
            let _ = clear_provisional(&file);
            file.unlock()?;
        }
        Ok((file, false))
    })?;
    Ok((file, Name::Lasting(path, is_new.into())))
}

/// Opens or makes memory that goes with its last user.
pub(super) fn transient(name: &str) -> Result<(File, Name)> {
    // After a failure this removes whatever was made.
    let mut owned = Name::Transient(checked(name)?.to_owned(), None);
    let (link, path) = (
        Path::new(checked(name)?),
        Path::new(SHM).join(checked(name)?),
    );
    sweep();
    let file = retrying(name, || {
        match DirBuilder::new().mode(0o700).create(own_folder()) {
            Err(why) if why.kind() != AlreadyExists => return Err(why),
            _ => {}
        }
        let naming = |why: io::Error| {
            io::Error::new(why.kind(), format!("{}: {why}", own_folder().display()))
        };
        let folder = open_folder(&own_folder()).map_err(naming)?;
        let file = open_at(&folder, link, OFlags::RDWR | OFlags::CREATE)?;
        join(&file)?;
        match linkat(&folder, link, CWD, &path, AtFlags::empty()) {
            Err(Errno::EXIST) => Ok(is_same(&fs::symlink_metadata(&path)?, &file).then_some(file)),
            linked => Ok(linked.map(|()| Some(file))?),
        }
    })?;
    let taken = || {
        Error::invalid(format!(
            "shared memory {name:?} exists, and is not transient"
        ))
    };
    let file = file.ok_or_else(taken)?;
    if let (Name::Transient(_, inode), Ok(metadata)) = (&mut owned, file.metadata()) {
        IN_USE.lock().push(*inode.insert(metadata.ino()));
    }
    Ok((file, owned))
}

/// Removes the name of POSIX shared memory. The memory goes when its last mapping does.
pub fn unlink_shared(name: &str) -> Result<()> {
    let link = Path::new(checked(name)?);
    let unlinked = shm::unlink(name);
    in_own_folder(|folder| _ = unlinkat(folder, link, AtFlags::empty()));
    sweep();
    unlinked.map_err(|why| Error::os(format_args!("cannot unlink shared memory {name:?}"), why))
}

/// Frees this user's transient memory that has no users left.
pub(super) fn sweep() {
    in_own_folder(|folder| {
        for entry in fs::read_dir(own_folder()).into_iter().flatten().flatten() {
            remove_if_unused(folder, &entry.file_name());
        }
    });
}

/// The name without its leading slashes, if it can be a file's.
fn checked(name: &str) -> Result<&str> {
    match name.trim_start_matches('/') {
        bare if matches!(bare, "" | "." | "..")
            || bare.len() > 255
            || bare.contains(['/', '\0']) =>
        {
            Err(Error::invalid(format!(
                "{name:?} cannot name shared memory: use up to 255 bytes, with no slash after the first"
            )))
        }
        bare => Ok(bare),
    }
}

fn own_folder() -> PathBuf {
    let user = rustix::process::geteuid().as_raw();
    Path::new(SHM).join(format!("hostpin-transient-{user}"))
}

/// Runs `work` on the folder of links, if there is one, and removes the folder once it is empty.
fn in_own_folder(work: impl FnOnce(&File)) {
    if let Ok(folder) = open_folder(&own_folder()) {
        work(&folder);
        let _ = fs::remove_dir(own_folder());
    }
}

/// Runs `attempt`, and again while another process is removing what it opens.
fn retrying<T>(name: &str, mut attempt: impl FnMut() -> io::Result<T>) -> Result<T> {
    let (started, tried) = (
        Instant::now(),
        format!("cannot open shared memory {name:?}"),
    );
    loop {
        match attempt() {
            Err(why) if matches!(why.kind(), NotFound | WouldBlock) && Path::new(SHM).is_dir() => {}
            done => return done.map_err(|why| Error::os(&tried, why)),
        }
        if started.elapsed() > PATIENCE {
            let message = format!("{tried}: another process keeps it locked");
            return Err(Error::new(ErrorKind::InUse, message));
        }
        std::thread::sleep(PAUSE);
    }
}

/// Takes the shared lock of a file that has not been removed.
fn join(file: &File) -> io::Result<()> {
    file.try_lock_shared().map_err(|why| match why {
        TryLockError::WouldBlock => WouldBlock.into(),
        TryLockError::Error(why) => why,
    })?;
    match file.metadata()?.nlink() {
        0 => Err(NotFound.into()),
        _ => Ok(()),
    }
}

fn clear_provisional(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(file.metadata()?.mode() & 0o777))
}

fn remove_if_unused(folder: &File, name: &OsStr) {
    // A forked child may have inherited the lock, and uses all that its parent did.
    let Some(in_use) = process::is_running().then(|| IN_USE.lock()) else {
        return;
    };
    if statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|it| in_use.contains(&it.st_ino)) {
        return;
    }
    let Ok(file) = open_at(folder, name.as_ref(), OFlags::RDWR) else {
        return;
    };
    if file.try_lock().is_ok() {
        if is_only_opener(&file) {
            // If this process is killed in between, the link that proves the file ours is still there.
            unlink_if_same(&Path::new(SHM).join(name), &file);
            unlink_if_same(&own_folder().join(name), &file);
        }
        // A child that was forked meanwhile would keep the lock.
        let _ = file.unlock();
    }
}

/// Whether nobody else has the file open or mapped, with hostpin or without. Only then does the
/// kernel grant a lease. A kernel without leases leaves the question to the locks.
fn is_only_opener(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: these requests take a number, and change only this descriptor.
    let request =
        |what, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), what, value) } == 0;
    // Someone who opens the file during the lease causes a signal, and this one is ignored by default.
    if !request(F_SETSIG, libc::SIGURG) {
        return true;
    }
    // Those who have found the file locked close it again at once.
    for _ in 0..40 {
        if request(libc::F_SETLEASE, libc::F_WRLCK) {
            request(libc::F_SETLEASE, libc::F_UNLCK);
            return true;
        }
        if io::Error::last_os_error().kind() != WouldBlock {
            return true;
        }
        std::thread::sleep(PAUSE / 2);
    }
    false
}

fn is_same(there: &Metadata, file: &File) -> bool {
    (file.metadata()).is_ok_and(|ours| (ours.dev(), ours.ino()) == (there.dev(), there.ino()))
}

fn unlink_if_same(path: &Path, file: &File) {
    if fs::symlink_metadata(path).is_ok_and(|there| is_same(&there, file)) {
        let _ = fs::remove_file(path);
    }
}
