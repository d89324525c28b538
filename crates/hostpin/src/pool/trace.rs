//! Records the pools' allocations in the file that the `trace` setting names.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use parking_lot::Mutex;

use crate::base::{Error, ErrorKind, Result, process};

#[derive(Debug, Clone, Copy)]
pub(super) enum Action {
    Allocate,
    Free,
}

struct Recorder {
    /// `None` after a failure to write.
    file: Option<BufWriter<File>>,
    started: Instant,
}

static RECORDER: Mutex<Option<Recorder>> = Mutex::new(None);

/// Starts the process's one trace, unless it has begun. `%p` in `path` stands for the process's id.
pub(super) fn start(path: &Path) -> Result<()> {
    let mut recorder = RECORDER.lock();
    if recorder.is_some() {
        return Ok(());
    }
    let named = path
        .to_str()
        .map(|path| path.replace("%p", &std::process::id().to_string()));
    let path = named.as_deref().map_or(path, Path::new);
    let file = File::create(path).map(BufWriter::new).and_then(|mut file| {
        writeln!(file, "Thread,Time,Action,Pointer,Size,Stream")?;
        file.flush().map(|()| file)
    });
    let unusable = |why| {
        Error::new(
            ErrorKind::InvalidSetting,
            format!("trace: cannot write {}: {why}", path.display()),
        )
    };
    process::flush_at_exit(flush);
    *recorder = Some(Recorder {
        file: Some(file.map_err(unusable)?),
        started: Instant::now(),
    });
    Ok(())
}

pub(super) fn record(action: Action, address: usize, len: usize) {
    let thread = rustix::thread::gettid().as_raw_nonzero();
    let action = match action {
        Action::Allocate => "allocate",
        Action::Free => "free",
    };
    write(|file, started| {
        let time = started.elapsed();
        let (hours, minutes, seconds) = (
            time.as_secs() / 3600,
            time.as_secs() / 60 % 60,
            time.as_secs() % 60,
        );
        // One write, so that a process that is killed leaves whole rows.
        let row = format!(
            "{thread},{hours:02}:{minutes:02}:{seconds:02}.{:06},{action},{address:#x},{len},0\n",
            time.subsec_micros()
        );
        file.write_all(row.as_bytes())
    });
}

pub(crate) fn flush() {
    write(|file, _| file.flush());
}

fn write(work: impl FnOnce(&mut BufWriter<File>, Instant) -> std::io::Result<()>) {
    let mut recorder = RECORDER.lock();
    if let Some(Recorder { file, started }) = &mut *recorder
        && let Some(Err(why)) = file.as_mut().map(|file| work(file, *started))
    {
        *file = None;
        drop(recorder);
        log::warn!("the trace ends here: {why}");
    }
}
