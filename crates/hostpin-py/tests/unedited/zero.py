"""One rank of a ZeRO job that knows nothing of hostpin. It ends when its input does."""

import sys

import deepspeed
import torch

# It would take a minute to compile, and pins nothing.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8))
to_host = {"device": "cpu", "pin_memory": True}
config = {
    "train_micro_batch_size_per_gpu": 16,
    "zero_optimization": {"stage": 2, "offload_optimizer": to_host, "reduce_bucket_size": 1 << 20},
    "zero_force_ds_cpu_optimizer": False,
}
optimizer = torch.optim.AdamW(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

torch.manual_seed(rank)
losses = []
for inputs in torch.randn(5, 16, 64):
    loss = torch.nn.functional.mse_loss(engine(inputs), inputs[:, :8])
    engine.backward(loss)
    engine.step()
    losses.append(loss.item().hex())
# One write keeps the ranks' lines apart.
sys.stdout.write(f"\nresult {rank} {' '.join(losses)}\n")
sys.stdout.flush()
sys.stdin.read()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
