"""PyTorch's own tools work beside the placeholder as they do with no accelerator."""

import torch
from fresh import fresh, needs_install
from torch import nn

pytestmark = needs_install


def before_and_after(work):
    import hostpin.torch

    before = work("before")
    assert hostpin.torch.install(placeholder=True) and torch.ones(1).pin_memory().is_pinned()
    return before, work("after")


@fresh()
def test_checkpointing_and_parallel_modules_give_the_same_gradients():
    from torch.utils.checkpoint import DefaultDeviceType, checkpoint

    def gradients(_):
        # PyTorch remembers the first accelerator that it finds.
        DefaultDeviceType.set_device_type(None)
        torch.manual_seed(0)
        model = nn.DataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
        for reentrant in (True, False):
            with torch.autocast("cpu"), torch.random.fork_rng():
                batch = torch.randn(4, 8, requires_grad=True)
                loss = checkpoint(model, batch, use_reentrant=reentrant).sum()
            loss.backward()
        return model.module[0].weight.grad

    assert torch.equal(*before_and_after(gradients))


@fresh(GLOO_SOCKET_IFNAME="lo")
def test_a_distributed_checkpoint_has_the_same_bytes(tmp_path):
    import torch.distributed.checkpoint as checkpoints

    state = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)).state_dict()

    def files(name):
        store = torch.distributed.FileStore(str(tmp_path / f"{name}.store"), 1)
        torch.distributed.init_process_group(store=store, rank=0, world_size=1)
        checkpoints.async_save(state, checkpoint_id=tmp_path / name).result()
        loaded = {key: torch.empty_like(value) for key, value in state.items()}
        checkpoints.load(loaded, checkpoint_id=tmp_path / name)
        torch.distributed.destroy_process_group()
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)
        return (tmp_path / name / "__0_0.distcp").read_bytes()

    before, after = before_and_after(files)
    assert before == after


@fresh()
def test_its_streams_and_its_memory_can_be_asked_about():
    import hostpin.torch

    assert hostpin.torch.install(placeholder=True) and torch.accelerator.is_available()
    with torch.Stream() as stream:
        stream.wait_stream(torch.accelerator.current_stream())
        assert stream.record_event().query()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() == 0
