"""install() where PyTorch has no accelerator. The tests with one are in torch_cuda."""

import pytest

import support
import torch
from fresh import fresh, needs_install


@fresh(CXX="no-such-compiler")
def test_an_older_pytorch_is_refused_with_the_oldest_version_that_works():
    import hostpin.torch

    if torch.__version__ >= "2.11":
        torch.__version__ = "2.11.0a0+git1234"
        assert not hostpin.torch.install()
        torch.__version__ = "2.9.1+cu128"
    for placeholder in (False, True):
        with pytest.raises(hostpin.UnavailableError, match=r"needs 2\.11 or later"):
            hostpin.torch.install(placeholder=placeholder)


@needs_install
@fresh(CXX="no-such-compiler")
def test_without_an_accelerator_nothing_changes():
    import hostpin.torch

    assert not hostpin.torch.install()
    assert not torch.accelerator.is_available()


@needs_install
@fresh()
def test_the_placeholder_pins_for_loaders_and_leaves_training_alone():
    import hostpin.torch

    assert hostpin.torch.install(placeholder=True)
    model = torch.nn.Linear(256, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.randn(32, 256)
    for batch in torch.utils.data.DataLoader(data, batch_size=16, pin_memory=True, num_workers=1):
        assert batch.is_pinned() and hostpin.stats()["tags"]["torch"] >= batch.nbytes
        model(batch).sum().backward()
        optimizer.step()
    assert support.status_bytes("VmLck") > 0
    del batch
    # In PyTorch 2.11 only CUDA has a function that empties the host's cache.
    getattr(torch.accelerator, "empty_host_cache", hostpin.trim)()
    assert support.status_bytes("VmLck") == 0
