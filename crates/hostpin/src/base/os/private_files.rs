//! Opens files of this user's own in a folder that every user may write to.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::process::geteuid;

/// Opens a file without following a link or waiting.
pub(crate) fn open_at(
    folder: impl rustix::fd::AsFd,
    name: &Path,
    flags: OFlags,
) -> io::Result<File> {
    let safely = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    match openat(folder, name, flags | safely, Mode::RUSR | Mode::WUSR) {
        Err(Errno::LOOP) => Err(io::Error::other("it is a link")),
        // In a program that has closed its standard output, what it prints would land in the file.
        Ok(fd) if fd.as_raw_fd() < 3 => Ok(rustix::io::fcntl_dupfd_cloexec(fd, 3)?.into()),
        opened => Ok(opened?.into()),
    }
}

/// Opens a folder that is this user's alone.
pub(crate) fn open_folder(folder: &Path) -> io::Result<File> {
    let opened = open_at(CWD, folder, OFlags::RDONLY)?;
    check_access(&opened.metadata()?, libc::S_IFDIR | 0o700)?;
    Ok(opened)
}

/// Fails unless the file is this user's alone, with the type and permissions of `mode`.
pub(crate) fn check_access(metadata: &Metadata, mode: u32) -> io::Result<()> {
    let (has, needs) = (metadata.mode() & 0o777, mode & 0o777);
    Err(io::Error::other(if metadata.uid() != geteuid().as_raw() {
        format!("it belongs to user {}", metadata.uid())
    } else if metadata.mode() & libc::S_IFMT != mode & libc::S_IFMT {
        "it is the wrong kind of file".into()
    } else if metadata.is_file() && metadata.nlink() > 1 {
        "it is a link".into()
    } else if has != needs {
        format!("its mode is {has:o}, not {needs:o}")
    } else {
        return Ok(());
    }))
}
