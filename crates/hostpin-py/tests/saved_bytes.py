"""Measures the saved activations that are in memory, without asking hostpin."""

import contextlib
from unittest import mock

from torch.multiprocessing.reductions import StorageWeakRef

import torch


class Meter:
    """Watches each storage that autograd saves, and each that a context fetches into.

    Those of `kept`, such as a model's weights and inputs, do not count.
    """

    def __init__(self, *kept):
        self._kept = {StorageWeakRef(tensor.untyped_storage()) for tensor in kept}
        self._sizes = {}
        self.peak = self.total = self.largest = 0

    def current(self):
        self._sizes = {it: size for it, size in self._sizes.items() if not it.expired()}
        return sum(self._sizes.values())

    def _watch(self, tensor):
        storage = tensor.untyped_storage()
        reference = StorageWeakRef(storage)
        if reference in self._kept or reference in self._sizes:
            return 0
        self._sizes[reference] = storage.nbytes()
        return storage.nbytes()

    def _sample(self, result):
        self.peak = max(self.peak, self.current())
        return result

    @contextlib.contextmanager
    def forward(self, context):
        """Enters `context`, and takes a sample after each call of its hooks."""
        hooks = torch.autograd.graph.saved_tensors_hooks
        pack, unpack, empty = torch.Tensor.detach, lambda tensor: tensor, torch.empty

        def intercept(*given):
            nonlocal pack, unpack
            pack, unpack = given
            return contextlib.nullcontext()

        def save(tensor):
            nbytes = self._watch(tensor)
            self.total, self.largest = self.total + nbytes, max(self.largest, nbytes)
            return self._sample(pack(tensor))

        def allocate(*arguments, **options):
            tensor = empty(*arguments, **options)
            self._watch(tensor)
            return self._sample(tensor)

        def restore(saved):
            with mock.patch.object(torch, "empty", allocate):
                return self._sample(unpack(saved))

        with contextlib.ExitStack() as stack:
            with mock.patch.object(torch.autograd.graph, "saved_tensors_hooks", intercept):
                stack.enter_context(context)
            stack.enter_context(hooks(save, restore))
            yield


def moved(offload, way="offloads"):
    return sum(stats[way]["bytes"] for stats in offload.own_stats().values())


def measured_step(model, loss_of, inputs, context=None):
    """Runs one step. Gives the gradients' bits, its meter and the bytes that it moved."""
    meter = Meter(*model.parameters(), *model.buffers(), *inputs)
    before = 0 if context is None else moved(context)
    torch.manual_seed(3)
    with meter.forward(context or contextlib.nullcontext()):
        loss = loss_of(*inputs)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    bits = torch.cat([gradient.flatten() for gradient in gradients]).view(torch.int32)
    return bits, meter, 0 if context is None else moved(context) - before


def assert_budgets_are_met(model, loss_of, inputs):
    """Checks three steps at each of four budgets, and gives a row of figures for each budget."""
    from hostpin.torch import offload_activations

    expected, plain, _ = measured_step(model, loss_of, inputs)
    assert expected.any()
    rows = []
    for percent in (25, 50, 75, 100):
        budget = plain.total * percent // 100
        offload, excess = offload_activations(budget=budget), plain.total - budget
        for step in range(3):
            bits, meter, moved_bytes = measured_step(model, loss_of, inputs, offload)
            assert torch.equal(bits, expected) and meter.peak <= budget, (percent, step)
            if step > 0:
                assert offload.own_stats()["cpu"]["planned"]
                assert moved_bytes <= (1.05 * excess + plain.largest if excess else 0), percent
        rows.append((percent, meter.peak / budget, excess and moved_bytes / excess))
    return rows
