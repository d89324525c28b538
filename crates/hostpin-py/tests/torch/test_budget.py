"""`offload_activations(budget=…)` on the CPU. Models from elsewhere are in ../transformers."""

import gc
import logging
import random
import weakref
from unittest import mock

import pytest

import torch
from fresh import fresh
from saved_bytes import Meter, assert_budgets_are_met, measured_step, moved
from support import KIB
from torch import nn


class Stack(nn.Module):
    """Each layer has a frozen weight, and all of them read one activation."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))
        self.register_buffer("frozen", torch.randn(len(self.layers), 64, 512) / 8)

    def forward(self, hidden, depth=12):
        gate = self.layers[0](hidden).sigmoid()
        for layer, frozen in zip(self.layers[:depth], self.frozen, strict=False):
            hidden = nn.functional.dropout(layer(hidden).tanh() * gate) @ frozen[:, :64]
        return hidden.square().mean()


def budget_for(model, batch, share):
    return int(measured_step(model, model, [batch])[1].total * share)


@fresh()
def test_only_the_excess_moves_and_frozen_weights_do_not_count():
    model = Stack()
    assert_budgets_are_met(model, model, [torch.randn(32, 64)])


@fresh()
def test_changing_shapes_and_depths_stay_right_and_within_the_budget():
    from hostpin.torch import offload_activations

    model, chance, seen = Stack(), random.Random(0), []
    budget = budget_for(model, torch.randn(32, 64), 0.5)
    offload = offload_activations(budget=budget)
    for _ in range(40):
        rows, depth = shape = chance.choice([8, 32, 48]), chance.choice([5, 12])
        step = model, lambda batch, depth=depth: model(batch, depth), [torch.randn(rows, 64)]
        expected, plain, _ = measured_step(*step)
        bits, meter, moved_bytes = measured_step(*step, offload)
        assert torch.equal(bits, expected) and meter.peak <= budget
        if seen[-1:] == [shape]:
            excess = plain.total - budget
            assert offload.own_stats()["cpu"]["planned"]
            assert moved_bytes <= (1.05 * excess + plain.largest if excess > 0 else 0)
        seen.append(shape)
    assert offload.own_stats()["cpu"]["on_device"] == {"current": 0, "peak": mock.ANY}
    assert budget * 0.9 < offload.own_stats()["cpu"]["on_device"]["peak"] <= budget


@fresh()
def test_a_plan_starts_copies_before_their_room_or_their_bytes_are_needed():
    from hostpin.torch import offload_activations

    offload = offload_activations(budget=8 * 4 * KIB, prefetch=0)
    for _ in range(2):
        hidden, left, back = torch.ones(KIB, requires_grad=True), [], []
        start = moved(offload)
        with offload:
            for _ in range(12):
                hidden = hidden.tanh()
                hidden.register_hook(lambda _, back=back: back.append(moved(offload, "prefetches")))
                left.append(moved(offload))
        hidden.sum().backward()
    assert [(nbytes - start) // (4 * KIB) for nbytes in left] == [0, 0, 1, 2, 3] + [4] * 7
    assert [(nbytes - start) // (4 * KIB) for nbytes in back][:7] == [0, 0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("share", [0.5, 1.5])
@fresh()
def test_passes_that_overlap_or_repeat_share_the_budget(share):
    from hostpin.torch import offload_activations

    model, batch = Stack(), torch.randn(32, 64)
    budget, weight = budget_for(model, batch, share), model.layers[1].weight
    offload = offload_activations(budget=budget)
    meter, pending = Meter(batch, *model.state_dict().values()), []
    torch.manual_seed(0)
    expected = torch.autograd.grad(model(batch), weight)[0]
    # These are plain steps, a pipeline, a graph that is used twice, and one that is dropped.
    for action in "FBFBFB" + "FFBFBFBB" + "FRB" * 3 + "FDFBFB":
        if action == "F":
            torch.manual_seed(0)
            with meter.forward(offload):
                pending.append(model(batch))
        elif action in "BR":
            (gradient,) = torch.autograd.grad(pending[0], weight, retain_graph=action == "R")
            assert torch.equal(gradient, expected)
        if action in "BD":
            del pending[0]
    assert meter.peak <= budget, (meter.peak, budget)
    assert meter.current() == 0


@fresh()
def test_one_context_around_a_whole_loop_plans_and_leaves_nothing_behind():
    from hostpin.torch import offload_activations

    model, batch = Stack(), torch.randn(32, 64)
    with offload_activations(budget=budget_for(model, batch, 0.5)) as offload:
        for _ in range(3):
            model(batch).backward()
    assert offload.own_stats()["cpu"]["planned"]
    assert offload.stats()["cpu"]["pool"]["requested"]["current"] == 0
    context, frozen = weakref.ref(offload), weakref.ref(model.frozen.untyped_storage())
    del offload, model
    gc.collect()
    assert context() is None and frozen() is None


@fresh()
def test_a_budget_that_cannot_be_met_warns_once_and_a_bad_one_is_refused():
    import hostpin.torch

    model, batch = Stack(), torch.randn(32, 64)
    offload = hostpin.torch.offload_activations(budget="4KiB")
    expected = measured_step(model, model, [batch])[0]
    with mock.patch.object(logging.getLogger("hostpin"), "warning") as warning:
        for _ in range(3):
            bits, meter, _ = measured_step(model, model, [batch], offload)
            assert torch.equal(bits, expected) and meter.peak <= 4 * batch.nbytes
    assert warning.call_count == 1 and "4.0 KiB" in warning.call_args.args
    for budget in (-1, "half", 0.5):
        with pytest.raises((ValueError, TypeError)):
            hostpin.torch.offload_activations(budget=budget)


@fresh()
def test_a_compiled_graph_which_unpacks_everything_at_once_moves_only_the_excess():
    from hostpin.torch import offload_activations

    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)))
    batch, loss_of = (
        torch.randn(32, 64),
        torch.compile(lambda x: model(x).sum(), backend="aot_eager"),
    )
    offload = offload_activations(budget=5 * batch.nbytes)
    expected = measured_step(model, loss_of, [batch])[0]
    for _ in range(2):
        bits, _, moved_bytes = measured_step(model, loss_of, [batch], offload)
    assert torch.equal(bits, expected) and moved_bytes == 3 * batch.nbytes


def chain(first, depth):
    for _ in range(depth):
        first = first.tanh()
    return first.sum()


@fresh()
def test_a_new_batch_at_each_step_does_not_count():
    from hostpin.torch import offload_activations

    offload, weight = offload_activations(budget=8 * 4 * KIB), torch.ones(KIB, requires_grad=True)
    for step in range(4):
        batch = torch.ones(KIB)
        with offload:
            loss = chain(batch * weight, 8)
        loss.backward()
        assert step == 0 or offload._trackers[weight.device]._tally is not None
    assert moved(offload) <= batch.nbytes * 2


@fresh()
def test_an_old_graph_comes_back_within_the_budget_after_steps_that_fitted():
    from hostpin.torch import offload_activations

    budget, weight = 8 * 4 * KIB, torch.ones(KIB, requires_grad=True)
    offload, meter, losses = offload_activations(budget=budget), Meter(weight), []
    for depth in (20, 20, 20, 8, 8, 8):
        if len(losses) == 2:
            losses.pop().backward()
        with meter.forward(offload):
            losses.append(chain(weight + 1, depth))
    losses[0].backward()
    assert meter.peak <= budget


@fresh()
def test_activations_that_are_subclasses_draw_one_warning():
    from hostpin.torch import offload_activations

    hidden = torch.ones(KIB, requires_grad=True).as_subclass(type("Sharded", (torch.Tensor,), {}))
    warning = mock.patch.object(logging.getLogger("hostpin"), "warning")
    with warning as warned, offload_activations(budget="4KiB"):
        hidden.sin().sin().sin()
    assert warned.call_count == 1 and "Sharded" in warned.call_args.args
