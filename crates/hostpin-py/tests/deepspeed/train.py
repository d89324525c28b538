"""One rank of a ZeRO job. It trains in each of the given ways, and writes what it saw as JSON."""

import argparse
import gc
import importlib.util
import json
import logging.handlers
import os
import sys
from collections import Counter
from pathlib import Path

from deepspeed.accelerator import get_accelerator

import deepspeed
import hostpin.deepspeed
import torch
from support import status_bytes


def start(stage, width, offload=True):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, width), torch.nn.Tanh(), torch.nn.Linear(width, width)]
    model = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(width, 8))
    zero, to_host = {"stage": stage}, {"device": "cpu", "pin_memory": True}
    if offload:
        zero["offload_optimizer"] = to_host
    if stage == 3:
        zero |= {"offload_param": to_host, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "zero_optimization": zero | {"reduce_bucket_size": 1 << 20},
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine, number):
    seed = torch.Generator().manual_seed(100 * number + torch.distributed.get_rank())
    inputs = torch.randn(16, 64, generator=seed)
    loss = torch.nn.functional.mse_loss(engine(inputs), inputs[:, :8])
    engine.backward(loss)
    engine.step()
    return loss.item().hex()


def counters():
    """What DeepSpeed has asked for, by its own count, and what hostpin has done."""
    # Older versions of DeepSpeed keep no count.
    tracker = getattr(sys.modules.get("deepspeed.utils.pin_memory_tracker"), "_tracker", None)
    stats = hostpin.stats()
    cuda = stats["drivers"].get("cuda", {})
    return Counter(
        asked_bytes=tracker._bytes if tracker else 0,
        asked=tracker._calls if tracker else 0,
        allocations=sum(pool["allocations"] for pool in stats["pools"]),
        slabs=sum(pool["slabs_pinned"] for pool in stats["pools"]),
        registrations=cuda.get("register_calls", 0),
        registered_bytes=cuda.get("registered_bytes", 0),
    )


def train(stage, width):
    before = counters()
    engine = start(stage, width)
    seen = {"losses": [step(engine, number) for number in range(5)], "stats": hostpin.stats()}
    seen |= counters() - before
    optimizer = engine.optimizer
    masters = getattr(optimizer, "single_partition_of_fp32_groups", None)
    buffers = (
        [master.grad for master in masters] if masters else [optimizer.grad_partitions_flat_buffer]
    )
    seen["pinned"] = [get_accelerator().is_pinned(buffer) for buffer in buffers]
    engine.destroy()
    seen["held_after_destroy"] = hostpin.stats()["tags"].get("deepspeed", 0)
    seen["pinned_after_destroy"] = [get_accelerator().is_pinned(buffer) for buffer in buffers]
    return seen


def swap_states(width):
    """ZeRO-2 that puts its optimizer's state away between steps."""
    engine, seen = start(2, width, offload=False), {"losses": [], "pinned": [], "counters": []}
    for number in range(5):
        seen["losses"].append(step(engine, number))
        engine.offload_states(pin_memory=True)
        (master,) = engine.optimizer.single_partition_of_fp32_groups
        seen["pinned"].append(get_accelerator().is_pinned(master))
        engine.reload_states()
        seen["counters"].append(counters())
    engine.destroy()
    return seen


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("width", type=int)
    parser.add_argument("ways", nargs="+")
    parser.add_argument("--local_rank")
    parser.add_argument("--native_op", help="the file of DeepSpeed's compiled pin_memory op")
    arguments = parser.parse_args()
    if arguments.native_op:
        spec = importlib.util.spec_from_file_location("quick_pin_memory", arguments.native_op)
        sys._deepspeed_pin_memory_op_module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys._deepspeed_pin_memory_op_module)
    warnings = logging.handlers.BufferingHandler(1000)
    logging.getLogger("hostpin").addHandler(warnings)
    # It would take a minute to compile, and pins nothing.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")

    seen = {}
    for way in arguments.ways:
        mode, job = way.split("/")
        # The native back end locks its own pages, which leaves the host driver nothing to do.
        os.environ["HOSTPIN_DRIVER"] = "cuda" if mode == "registration" else ""
        if mode != "stock":
            hostpin.deepspeed.install(mode)
        width = arguments.width
        seen[way] = swap_states(width) if job == "swap" else train(int(job), width)
        gc.collect()
        seen[way]["locked_at_end"] = status_bytes("VmLck")
        hostpin.deepspeed.uninstall()
    seen["warnings"] = [record.getMessage() for record in warnings.buffer]
    (arguments.folder / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
