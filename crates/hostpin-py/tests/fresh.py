"""Gives a test a process of its own, forked from one that has imported PyTorch and not hostpin.

An allocator or a device cannot be uninstalled, and importing PyTorch for each test would take
longer than all the tests.
"""

import faulthandler
import functools
import inspect
import multiprocessing
import os
import runpy
import tempfile

import pytest

import support
import torch

_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = ["torch", "torch._dynamo", "pytest"]
_CONTEXT.set_forkserver_preload(PRELOADED)


needs_install = pytest.mark.skipif(torch.__version__ < "2.11", reason="install() needs 2.11")


def _run(file, name, arguments, environment, memlock, log):
    os.dup2(os.open(log, os.O_WRONLY), 2)
    faulthandler.dump_traceback_later(2 * support.PATIENCE, exit=True)
    faulthandler.enable()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    if memlock:
        support.limit_memlock(memlock)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    runpy.run_path(file)[name].__wrapped__(**arguments)
    assert support.Sim("cuda").list("violations") == []


def fresh(*, simulated=False, memlock=None, **variables):
    """With `simulated`, the driver is CUDA's, on its simulator."""
    if simulated:
        variables |= support.simulator("cuda") | {"HOSTPIN_DRIVER": "cuda"}

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            with tempfile.NamedTemporaryFile("r", errors="replace") as log:
                job = (inspect.unwrap(test).__code__.co_filename, test.__name__, arguments)
                setting = (support.clean_environment(**variables), memlock)
                child = _CONTEXT.Process(target=_run, args=(*job, *setting, log.name))
                child.start()
                child.join()
                assert child.exitcode == 0, log.read()

        return launch

    return decorate
