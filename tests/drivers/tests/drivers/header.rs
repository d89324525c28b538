//! The C headers against the Rust types: every offset, signature and constant.
//!
//! The assertions are written from the Rust side, and the C compiler judges them. The first header
//! must agree too, on all that it declares.

use std::ffi::{c_char, c_void};
use std::fmt::Write;
use std::fs;
use std::mem::offset_of;

use accelerator_api::abi::{ABI_VERSION, Entry, Loader, RawCopy, RawDeviceInfo, RawError, Table};
use accelerator_api::{Capabilities, DEFAULT_PRIORITY, RegisterFlags, Traits};
use hostpin_testkit::workspace_root;

use crate::cc;

const CURRENT: &str = "crates/accelerator-api/include/accelerator.h";
const FIRST: &str = "tests/drivers/minimal/accelerator.h";

/// A Rust type that C can name.
trait InC {
    fn name() -> String;
}

macro_rules! named {
    ($($rust:ty => $c:literal,)*) => {$(
        impl InC for $rust {
            fn name() -> String {
                $c.into()
            }
        }
    )*};
}

named! {
    () => "void",
    c_void => "void",
    c_char => "char",
    i32 => "int32_t",
    u32 => "uint32_t",
    u64 => "uint64_t",
    usize => "size_t",
    Loader => "accelerator_loader",
    RawError => "accelerator_error",
    RawDeviceInfo => "accelerator_device_info",
    RawCopy => "accelerator_copy",
    Table => "accelerator_table",
}

impl<T: InC> InC for *mut T {
    fn name() -> String {
        format!("{} *", T::name())
    }
}

impl<T: InC> InC for *const T {
    fn name() -> String {
        format!("{} const *", T::name())
    }
}

impl<T: InC, const N: usize> InC for [T; N] {
    fn name() -> String {
        format!("{}[{N}]", T::name())
    }
}

macro_rules! functions {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R: InC, $first: InC, $($rest: InC),*> InC
            for Option<unsafe extern "C" fn($first, $($rest),*) -> R>
        {
            fn name() -> String {
                let arguments = [$first::name(), $($rest::name()),*];
                format!("{} (*)({})", R::name(), arguments.join(", "))
            }
        }
        functions!($($rest)*);
    };
}
functions!(A B C D E F G H);

/// A word that a header has if it declares something, and what must then be true in C.
type Fact = (String, String);

fn field<S: InC, F: InC>(name: &str, offset: usize, _: fn(&S) -> &F) -> Fact {
    let (owner, kind) = (S::name(), F::name());
    let same = format!("__builtin_types_compatible_p(__typeof__((({owner} *)0)->{name}), {kind})");
    (
        name.into(),
        format!("offsetof({owner}, {name}) == {offset} && {same}"),
    )
}

macro_rules! fields {
    ($($owner:ident { $($name:ident)* })*) => {{
        $(assert_eq!(field_names(stringify!($owner)), [$(stringify!($name)),*]);)*
        let sizes = [$(format!("sizeof({}) == {}", $owner::name(), size_of::<$owner>())),*];
        let fields = vec![$($(
            field(stringify!($name), offset_of!($owner, $name), |it: &$owner| &it.$name),
        )*)*];
        (fields, sizes)
    }};
}

/// Read from the source, because nothing can list the fields of a non-exhaustive struct.
fn field_names(name: &str) -> Vec<String> {
    let path = workspace_root().join("crates/accelerator-api/src/abi.rs");
    let source = fs::read_to_string(path).unwrap();
    let (_, body) = source
        .split_once(&format!("pub struct {name} {{\n"))
        .unwrap();
    let lines = body.lines().take_while(|line| *line != "}");
    let field = |line: &str| Some(line.strip_prefix("    pub ")?.split_once(':')?.0.to_owned());
    lines.filter_map(field).collect()
}

fn shouted(camel: &str) -> String {
    let mut text = String::new();
    for c in camel.chars() {
        if c.is_ascii_uppercase() && !text.is_empty() {
            text.push('_');
        }
        text.push(c.to_ascii_uppercase());
    }
    text
}

/// Read from the source, because nothing can list the variants of a non-exhaustive enum.
fn variants(file: &str, name: &str) -> Vec<(String, u64)> {
    let path = workspace_root()
        .join("crates/accelerator-api/src")
        .join(file);
    let source = fs::read_to_string(path).unwrap();
    let (_, body) = source.split_once(&format!("pub enum {name} {{\n")).unwrap();
    let lines = body.lines().map(str::trim).take_while(|line| *line != "}");
    let variant = |line: &str| {
        let (name, number) = line.trim_end_matches(',').split_once(" = ").unwrap();
        (shouted(name), number.parse().unwrap())
    };
    lines
        .filter(|line| !line.starts_with("//"))
        .map(variant)
        .collect()
}

fn constants() -> Vec<Fact> {
    macro_rules! flags {
        ($kind:ty) => {
            Vec::from_iter(
                <$kind>::all()
                    .iter_names()
                    .map(|(name, it)| (name.into(), it.bits().into())),
            )
        };
    }
    let plain = [
        ("OK", 0),
        ("ABI_VERSION", ABI_VERSION),
        ("DEFAULT_PRIORITY", DEFAULT_PRIORITY as u32),
    ];
    let groups: [(_, Vec<(String, u64)>); 8] = [
        (
            "",
            plain
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        ),
        ("CAPABILITY_", flags!(Capabilities)),
        ("TRAIT_", flags!(Traits)),
        ("REGISTER_", flags!(RegisterFlags)),
        ("ERROR_", variants("error.rs", "ErrorKind")),
        ("DIRECTION_", variants("types.rs", "Direction")),
        ("ADVICE_", variants("types.rs", "Advice")),
        ("LOCATION_", variants("types.rs", "Location")),
    ];
    let mut facts = Vec::new();
    for (prefix, members) in groups {
        for (name, value) in members {
            let name = format!("ACCELERATOR_{prefix}{name}");
            facts.push((name.clone(), format!("{name} == {value}")));
        }
    }
    facts
}

/// Compiles `header` with every fact, or if it is `old`, with those about what it declares.
fn agrees(header: &str, old: bool) -> Result<(), String> {
    let (mut facts, sizes) = fields! {
        Loader { size abi_version log }
        RawError { size code code_name call message }
        RawDeviceInfo {
            size capabilities traits alignment max_registration total_memory name pci_id
            max_registration_count
        }
        RawCopy { size host len token memory offset }
        Table {
            size abi_version priority load describe device_count device_info open
            register_host_memory unregister_host_memory is_registered device_pointer
            alloc_host free_host alloc_device free_device
            create_stream destroy_stream synchronize_stream is_capturing
            create_event destroy_event record_event query_event synchronize_event wait_event
            copy copy_batch alloc_managed free_managed advise prefetch
        }
    };
    facts.extend(constants());
    let entry = <Option<Entry>>::name();
    let entry = format!("__builtin_types_compatible_p(accelerator_entry, {entry})");
    facts.push(("accelerator_entry".into(), entry));
    if old {
        let code = header
            .lines()
            .filter(|line| !line.trim().starts_with(['/', '*']));
        let code = code.flat_map(|line| line.split("/*").next());
        let words = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let words: Vec<_> = words.collect();
        facts.retain(|(word, _)| words.contains(&word.as_str()));
    } else {
        facts.extend(sizes.map(|size| (String::new(), size)));
    }

    let mut source = header.to_owned();
    for (_, fact) in facts {
        writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap();
    }
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("facts.c");
    fs::write(&file, source).unwrap();
    cc(|cc| cc.arg("-fsyntax-only").arg(file))
}

fn read(header: &str) -> String {
    fs::read_to_string(workspace_root().join(header)).unwrap()
}

#[test]
fn the_header_matches_the_rust_types() {
    agrees(&read(CURRENT), false).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn nothing_that_the_first_header_declares_has_moved() {
    agrees(&read(FIRST), true).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn a_changed_offset_signature_or_constant_is_noticed() {
    for (from, to) in [
        ("char call[64]", "char call[60]"),
        ("uint32_t *count", "uint64_t *count"),
        ("const accelerator_copy *op,", "accelerator_copy *op,"),
        ("ERROR_NO_DEVICE 4", "ERROR_NO_DEVICE 40"),
        ("(UINT64_C(1) << 15)", "(UINT64_C(1) << 16)"),
    ] {
        for (header, old) in [(CURRENT, false), (FIRST, true)] {
            let errors = agrees(&read(header).replace(from, to), old).expect_err(to);
            assert!(errors.contains("static"), "{errors}");
        }
    }
}

#[test]
fn the_first_header_is_never_edited() {
    let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    assert_eq!(
        read(FIRST).bytes().fold(0xcbf2_9ce4_8422_2325, fnv),
        0x968a_fd17_599a_d78f
    );
}
