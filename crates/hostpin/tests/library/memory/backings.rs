//! What regions can be made of.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hostpin::{Backing, ErrorKind, PinOptions, PinState, Reason, Region};
use hostpin_testkit::{Status, Vendor, mapping_at};
use tempfile::NamedTempFile;

use crate::rig::{KIB, MIB, Rig, at, make_fail, pattern, refused, required, setup};

/// A name in `/dev/shm`, removed on drop.
pub struct SharedName(pub String);

impl SharedName {
    pub fn new() -> Self {
        Self(format!("hostpin-test-{:x}", fastrand::u64(..)))
    }

    fn backing(&self, len: usize) -> Backing {
        let name = self.0.clone();
        Backing::Shared { name, len }
    }

    fn path(&self) -> PathBuf {
        Path::new("/dev/shm").join(&self.0)
    }
}

impl Drop for SharedName {
    fn drop(&mut self) {
        let _ = hostpin::unlink_shared(&self.0);
    }
}

fn file_with(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn file(path: impl AsRef<Path>, writable: bool) -> Backing {
    let path = path.as_ref().to_owned();
    Backing::File { path, writable }
}

fn bytes_of(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

/// Writes, uploads and downloads the whole region, which ends up holding `pattern(2, _)`.
fn copy_both_ways(rig: Rig, mut region: Region) {
    let (stream, len) = (rig.gpu.stream().unwrap(), region.len());
    region.write_at(0, &pattern(1, len)).unwrap();
    let copy = stream.upload(region, rig.device(len)).unwrap();
    let (region, device) = copy.wait().unwrap();
    assert!(rig.contents(&device) == pattern(1, len));
    let copy = stream.download(rig.device_with(&pattern(2, len)), region);
    let (_, region) = copy.unwrap().wait().unwrap();
    assert!(bytes_of(&region) == pattern(2, len));
    region.close().unwrap();
}

#[test]
fn new_memory_of_every_kind_is_zeroed_pinned_and_copied() {
    setup().everywhere(|rig| {
        let (name, len) = (SharedName::new(), 2 * MIB + 5);
        for backing in [
            Backing::Anonymous(len),
            Backing::HugePages(len),
            Backing::Memfd(len),
            name.backing(len),
        ] {
            let region = rig.gpu.region(backing, &required()).unwrap();
            assert_eq!(region.state(), rig.pinned());
            assert!(rig.is_pinned(region.as_ptr().addr() + len - 1));
            assert!(bytes_of(&region) == vec![0; len]);
            copy_both_ways(rig, region);
        }
        assert!(fs::read(name.path()).unwrap() == pattern(2, len));
    });
}

#[test]
fn explicit_huge_pages_are_had_or_a_note_says_why_not() {
    setup().on(Vendor::Cuda, |rig| {
        let region = (rig.gpu.region(Backing::HugePages(4 * MIB), &required())).unwrap();
        let had = mapping_at(region.as_ptr().addr()).unwrap().has_flag("ht");
        let noted = (region.notes().iter()).any(|note| note.contains("explicit huge pages"));
        assert_ne!(had, noted, "{:?}", region.notes());
    });
}

#[test]
fn shared_memory_that_level_zero_refuses_stays_pageable_after_one_attempt() {
    setup().on(Vendor::Xpu, |rig| {
        let region = (rig
            .gpu
            .region(Backing::Memfd(4 * MIB), &PinOptions::default()))
        .unwrap();
        assert_eq!(region.state(), PinState::Pageable(Reason::Driver));
        assert_eq!(rig.sim().calls("register"), 1);
        assert_eq!(rig.region(MIB + 1).state(), PinState::Registered);
    });
}

#[test]
fn a_memfd_cannot_be_shortened_and_its_descriptor_reaches_the_same_bytes() {
    setup().everywhere(|rig| {
        let mut first = rig.gpu.region(Backing::Memfd(MIB), &required()).unwrap();
        let file = File::from(first.fd().unwrap().try_clone_to_owned().unwrap());
        assert_eq!(
            file.set_len(1).unwrap_err().raw_os_error(),
            Some(libc::EPERM)
        );
        let second = rig.gpu.region(Backing::Fd(file.into()), &required());
        first.write_at(0, &pattern(1, MIB)).unwrap();
        let copy = (rig.gpu.stream().unwrap()).upload(second.unwrap(), rig.device(MIB));
        assert!(rig.contents(&copy.unwrap().wait().unwrap().1) == pattern(1, MIB));
    });
}

#[test]
fn a_download_reaches_a_writable_file_even_where_the_vendor_refuses_to_pin_it() {
    setup().everywhere(|rig| {
        let on_disk = file_with(&vec![0; MIB + 1]);
        let region = rig.gpu.region(file(&on_disk, true), &PinOptions::default());
        let region = region.unwrap();
        assert_eq!(region.state().is_pinned(), region.why_pageable().is_none());
        copy_both_ways(rig, region);
        assert!(fs::read(&on_disk).unwrap() == pattern(2, MIB + 1));
    });
}

#[test]
fn a_read_only_file_is_pinned_or_staged_with_a_reason_and_never_altered() {
    let upload = |rig: Rig, expected: PinState| {
        let (data, stream) = (pattern(1, 2 * MIB + 1), rig.gpu.stream().unwrap());
        let on_disk = file_with(&data);
        let region = rig
            .gpu
            .region(file(&on_disk, false), &PinOptions::default());
        let mut region = region.unwrap();
        assert_eq!(region.state(), expected);
        assert_eq!(expected.is_pinned(), region.why_pageable().is_none());
        refused(
            region.write_at(0, b"x"),
            ErrorKind::InvalidInput,
            &["read-only"],
        );
        let copy = stream.upload(region, rig.device(data.len())).unwrap();
        let (region, device) = copy.wait().unwrap();
        assert!(rig.contents(&device) == data);
        let mapping = mapping_at(region.as_ptr().addr()).unwrap();
        assert_eq!(mapping.bytes("Anonymous"), 0);
        let back = stream.download(device, region);
        refused(back, ErrorKind::InvalidInput, &["read-only"]);
        assert!(fs::read(&on_disk).unwrap() == data);
    };
    let staged = PinState::Pageable(Reason::Driver);
    setup().on_host(|rig| upload(rig, PinState::Locked));
    setup().on(Vendor::Cuda, |rig| {
        upload(rig, PinState::Registered);
        rig.sim().fail_nth("register", 1, Status::NotSupported);
        upload(rig, staged);
    });
    let without = setup().sim("attribute:read_only_register=0");
    without.on_simulators(|rig| {
        upload(rig, staged);
        assert_eq!(rig.stats().failed_calls, 0, "the driver was never asked");
    });
}

#[test]
fn a_part_of_pinned_shared_memory_is_pinned_and_copied_in_place() {
    setup().everywhere(|rig| {
        let name = SharedName::new();
        fs::write(name.path(), pattern(1, 4 * MIB)).unwrap();
        let region = rig.gpu.region(file(name.path(), true), &required());
        let tensor = at(region.as_ref().unwrap().as_ptr().addr() + 4104);
        assert_eq!(rig.gpu.query(tensor).unwrap().state, rig.pinned());
        // SAFETY: it lies in the region, and nothing writes to it.
        let tensor = unsafe { rig.gpu.borrow_host(tensor, 64 * KIB) }.unwrap();
        let copy = (rig.gpu.stream().unwrap()).upload(tensor, rig.device(64 * KIB));
        let (_, device) = copy.unwrap().wait().unwrap();
        assert!(rig.contents(&device) == pattern(1, 4 * MIB)[4104..][..64 * KIB]);
        assert_eq!(rig.pinned_bytes(), 4 * MIB, "no staging ring was needed");
    });
}

#[test]
fn a_full_dev_shm_is_an_error_that_leaves_no_name_behind() {
    setup().everywhere(|rig| {
        let (new, sparse) = (SharedName::new(), SharedName::new());
        let file = File::create(sparse.path()).unwrap();
        file.set_len(32 * MIB as u64).unwrap();
        make_fail(libc::SYS_fallocate, None, libc::ENOSPC);
        for name in [&new, &sparse] {
            let region = (rig.gpu).region(name.backing(32 * MIB), &PinOptions::default());
            refused(region, ErrorKind::OutOfMemory, &["32.0 MiB", "--shm-size"]);
        }
        assert!(!new.path().exists() && sparse.path().exists());
    });
}

#[test]
fn what_cannot_be_mapped_is_named() {
    setup().on_host(|rig| {
        let region = |backing| rig.gpu.region(backing, &PinOptions::default());
        let (folder, invalid) = (tempfile::tempdir().unwrap(), ErrorKind::InvalidInput);
        let (missing, pipe) = (folder.path().join("missing"), folder.path().join("pipe"));
        refused(region(file(missing, false)), ErrorKind::Os, &["missing"]);
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
        for path in [folder.path(), &pipe] {
            refused(region(file(path, false)), invalid, &["regular file"]);
        }
        assert!(
            region(file(file_with(b"").path(), false))
                .unwrap()
                .is_empty()
        );

        let (name, len) = ("a/b".to_owned(), MIB);
        refused(region(Backing::Shared { name, len }), invalid, &["a/b"]);
        let short = SharedName::new();
        region(short.backing(MIB)).unwrap();
        refused(
            region(short.backing(2 * MIB)),
            invalid,
            &["exists with 1.0 MiB"],
        );
        assert_eq!(region(short.backing(KIB)).unwrap().len(), KIB);
        assert_eq!(fs::metadata(short.path()).unwrap().len(), MIB as u64);
    });
}

#[test]
fn reading_a_file_that_was_shortened_is_an_error_and_not_a_signal() {
    setup().on_host(|rig| {
        let on_disk = file_with(&pattern(1, MIB));
        let region = rig.gpu.region(file(&on_disk, false), &required()).unwrap();
        on_disk.as_file().set_len(0).unwrap();
        refused(region.read_at(KIB, &mut [0; 8]), ErrorKind::Os, &["file"]);
    });
}
