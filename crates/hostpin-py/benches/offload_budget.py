"""Measures `offload_activations(budget=…)` on small models from `transformers`, on the CPU.

For each budget it prints a warm step's peak and the bytes that it moves. Then it times steps with a
budget that holds everything, in turn with plain steps and with hooks that do nothing.
"""

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path

import hostpin.torch
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from saved_bytes import assert_budgets_are_met, measured_step, moved
from small_models import MODELS


def seconds(model, loss_of, inputs, context):
    model.zero_grad()
    inputs = [tensor.clone() for tensor in inputs]
    start = time.perf_counter()
    with context:
        loss = loss_of(*inputs)
    loss.backward()
    return time.perf_counter() - start


def report(name, step, rounds):
    total = measured_step(*step)[1].total
    print(f"{name}: {hostpin.format_size(total)} saved")
    for percent, peak, excess in assert_budgets_are_met(*step)[:-1]:
        print(f"  at {percent}%: peak / budget {peak:.3f}, moved / excess {excess:.3f}")
    offload = hostpin.torch.offload_activations(budget=total)
    idle = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    times = {contextlib.nullcontext(): [], offload: [], idle: []}
    for context in [*times] * 3:
        seconds(*step, context)
    before, order = moved(offload), list(times)
    for turn in range(rounds):
        for context in order[turn % 3 :] + order[: turn % 3]:
            times[context].append(seconds(*step, context))
    plain, *others = times.values()
    ours, hooks = (statistics.median(map(float.__truediv__, it, plain)) for it in others)
    print(
        f"  at 100%: moved {moved(offload) - before} bytes, time / plain step {ours:.3f} "
        f"(empty hooks {hooks:.3f}; a plain step takes {statistics.median(plain) * 1e3:.0f} ms)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=4, help="the models' width (the tests use 1)")
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each kind")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name, build in MODELS.items():
        torch.manual_seed(0)
        report(name, build(arguments.scale), arguments.rounds)


if __name__ == "__main__":
    main()
