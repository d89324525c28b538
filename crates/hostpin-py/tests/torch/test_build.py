"""Compiling the shim on first use. A tiny source stands for it, to keep these quick."""

import os

import pytest

import torch
from fresh import fresh, needs_install


def prepare(folder):
    """A source, and a function that counts the compiler's runs."""
    source, compiler, log = folder / "tiny.cpp", folder / "a compiler", folder / "runs"
    source.write_text('extern "C" [[gnu::visibility("default")]] int answer() { return 42; }')
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    os.environ.update(CXX=f"'{compiler}'", TORCH_EXTENSIONS_DIR=str(folder / "the cache"))
    return source, lambda: len(log.read_text())


@fresh()
def test_ranks_that_start_together_build_once(tmp_path):
    from hostpin.torch._build import load

    source, runs = prepare(tmp_path)
    ranks = []
    for _ in range(4):
        ranks.append(os.fork())
        if ranks[-1] == 0:
            os._exit(load(source).answer())
    assert [os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]) for rank in ranks] == [42] * 4
    os.environ["CXX"] = "no-such-compiler"
    assert load(source).answer() == 42 and runs() == 1


@fresh()
def test_another_version_or_source_or_a_damaged_library_is_built_anew(tmp_path):
    from hostpin.torch import _build

    source, runs = prepare(tmp_path)
    _build.load(source)
    (library,) = tmp_path.glob("*/hostpin/*.so")
    half = library.read_bytes()[:4096]
    library.unlink()
    library.write_bytes(half)
    changes = (
        lambda: None,
        lambda: setattr(torch, "__version__", "9.9"),
        lambda: setattr(_build, "__version__", "9.9"),
        lambda: source.write_text(source.read_text() + "\n"),
    )
    for count, change in enumerate(changes, 2):
        change()
        assert _build.load(source).answer() == 42 and runs() == count


@fresh()
def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    from hostpin.torch._build import load

    source, _ = prepare(tmp_path)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(source / "inside a file")
    assert load(source).answer() == 42


@needs_install
@fresh()
def test_a_failed_build_gives_its_reason_and_changes_nothing(tmp_path):
    import hostpin.torch

    source, _ = prepare(tmp_path)
    source.write_text("#error the interface has changed")
    with pytest.raises(hostpin.UnavailableError, match="the interface has changed"):
        hostpin.torch._build.load(source)
    os.environ["CXX"] = "no-such-compiler"
    with pytest.raises(hostpin.UnavailableError, match=r"no-such-compiler.*CXX"):
        hostpin.torch.install(placeholder=True)
    assert not torch.accelerator.is_available()
    assert {file.suffix for file in tmp_path.glob("*/hostpin/*")} == {".lock"}
