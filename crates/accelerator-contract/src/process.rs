//! What the kernel says about the process that runs a check, and its limit on locked memory.

use std::{fs, io};

pub fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The sum of some numbers in `/proc/self/status`. A key that the kernel lacks counts as 0.
fn status(keys: &[&str]) -> io::Result<usize> {
    let text = fs::read_to_string("/proc/self/status")?;
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    Ok(fields
        .filter(|(key, _)| keys.contains(key))
        .filter_map(|(_, value)| value.split_whitespace().next()?.parse::<usize>().ok())
        .sum())
}

/// The bytes that the kernel counts as locked or pinned.
pub fn locked_bytes() -> io::Result<usize> {
    Ok(status(&["VmLck", "VmPin"])? * 1024)
}

pub fn resident_bytes() -> io::Result<usize> {
    Ok(status(&["VmRSS"])? * 1024)
}

/// The most that has been resident at once.
pub fn peak_bytes() -> io::Result<usize> {
    Ok(status(&["VmHWM"])? * 1024)
}

pub fn threads_and_files() -> io::Result<usize> {
    Ok(status(&["Threads"])? + fs::read_dir("/proc/self/fd")?.count())
}

/// The result of a system call that returns 0 when it succeeds.
pub fn checked(status: libc::c_long) -> io::Result<()> {
    (status == 0)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}

/// `RLIMIT_MEMLOCK`, in bytes.
pub fn memlock_limit() -> io::Result<usize> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the result goes to a live local.
    checked(unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) }.into())?;
    Ok(usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX))
}

/// Lowers `RLIMIT_MEMLOCK` for good, and gives up this thread's privileges so that it binds root.
pub fn lower_memlock_limit(bytes: usize) -> io::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    let limit = libc::rlimit {
        rlim_cur: bytes as libc::rlim_t,
        rlim_max: bytes as libc::rlim_t,
    };
    let (mut header, none) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: each pointer is to a live local with the layout that the kernel expects.
    unsafe {
        checked(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit).into())?;
        checked(libc::syscall(libc::SYS_capset, &mut header, &none))
    }
}

/// Has the kernel end this process with its parent, so that a hung driver is not left behind.
pub fn die_with_parent() {
    // SAFETY: this request takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
}
