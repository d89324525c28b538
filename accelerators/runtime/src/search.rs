//! Finds a vendor's library: the file that the user named, the one already loaded, or a new one.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

use accelerator_api::library::Library;
use accelerator_api::{Error, ErrorKind, Result};

use crate::Symbols;

/// The value of a library's variable that turns its driver off.
const OFF: &str = "none";

/// Where a vendor's library may be.
#[derive(Debug)]
pub struct Search {
    /// The variable that names the file. If it is set, nothing else is tried.
    pub variable: &'static str,
    /// The sonames, best first.
    pub sonames: &'static [&'static str],
    /// Other names under which a framework may have loaded its own copy.
    pub bundled_as: &'static [&'static str],
    /// Folders to try after the system's library path: a variable, and a folder under its value.
    pub homes: &'static [(&'static str, &'static str)],
    /// Folders to try last.
    pub folders: &'static [&'static str],
}

impl Search {
    /// Opens the library, and says under which name.
    pub fn open(&self) -> Result<(Library, String)> {
        let variable = self.variable;
        match env::var_os(variable).filter(|file| !file.is_empty()) {
            Some(file) if file == OFF => Err(failure(
                ErrorKind::Absent,
                format!("turned off by {variable}={OFF}"),
            )),
            // Someone who names a file expects it to work, so its absence is worth a warning.
            Some(file) => open(&file).map_err(|why| {
                let message = format!("{} (named by {variable})", why.message());
                failure(ErrorKind::Unavailable, message)
            }),
            None => self.already_loaded().map_or_else(|| self.installed(), Ok),
        }
    }

    /// Opens the library, looks up its functions with `bind`, and starts it with `start`, which
    /// gives its name and version. Returns the functions and a line that describes the library.
    #[doc(hidden)]
    pub fn start<T>(
        &self,
        bind: impl FnOnce(&mut Symbols<'_>) -> T,
        start: impl FnOnce(&mut T) -> Result<String>,
    ) -> Result<(T, String)> {
        let (library, name) = self.open()?;
        let mut symbols = Symbols::new(&library);
        let mut functions = bind(&mut symbols);
        let file = symbols.file().unwrap_or(name);
        let started = symbols.check_core().and_then(|()| start(&mut functions));
        let version = started.map_err(|why| unusable(&file, &why))?;
        Ok((functions, format!("{version} ({file})")))
    }

    /// A second copy would not know the framework's memory and streams.
    fn already_loaded(&self) -> Option<(Library, String)> {
        let mut names = self.sonames.iter().chain(self.bundled_as);
        names.find_map(|&name| Some((Library::already_loaded(name)?, name.to_owned())))
    }

    fn installed(&self) -> Result<(Library, String)> {
        let under_home = |(home, folder): &(&str, &str)| {
            let home = PathBuf::from(env::var_os(home)?);
            home.is_absolute().then(|| home.join(folder))
        };
        let folders: Vec<_> = (self.homes.iter().filter_map(under_home))
            .chain(self.folders.iter().map(PathBuf::from))
            .collect();
        let mut broken = Vec::new();
        for folder in [&PathBuf::new()].into_iter().chain(&folders) {
            for soname in self.sonames {
                match open(folder.join(soname).as_os_str()) {
                    Ok(found) => return Ok(found),
                    Err(why) if why.kind() == ErrorKind::Absent => {}
                    Err(why) => broken.push(why.message().to_owned()),
                }
            }
        }
        if !broken.is_empty() {
            return Err(failure(ErrorKind::Unavailable, broken.join("; ")));
        }
        let folders: Vec<_> = folders.iter().map(|f| f.to_string_lossy()).collect();
        let message = format!(
            "no {} on the library path or in {}; {} can name the file",
            self.sonames.join(" or "),
            folders.join(", "),
            self.variable
        );
        Err(failure(ErrorKind::Absent, message))
    }
}

/// Says which file failed to start. Whatever the status, the library is then of no use.
fn unusable(file: &str, why: &Error) -> Error {
    let (kind, cause) = match (why.kind(), why.message()) {
        (ErrorKind::NoDevice, "") => (ErrorKind::NoDevice, "no device found".to_owned()),
        (ErrorKind::NoDevice, cause) => (ErrorKind::NoDevice, cause.to_owned()),
        (kind, "") => (ErrorKind::Unavailable, kind.to_string()),
        (_, cause) => (ErrorKind::Unavailable, cause.to_owned()),
    };
    let error = Error::new(kind, why.call()).with_code(why.code(), why.code_name());
    error.with_message(format!("{file}: {cause}"))
}

fn open(name: &OsStr) -> Result<(Library, String)> {
    // SAFETY: the file is the vendor's own library, or the one that the user named as such.
    let library = unsafe { Library::open(name) }?;
    Ok((library, name.to_string_lossy().into_owned()))
}

fn failure(kind: ErrorKind, message: String) -> Error {
    Error::new(kind, "").with_message(message)
}
