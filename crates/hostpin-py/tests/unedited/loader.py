"""Feeds a device from a DataLoader, and knows nothing of hostpin. It ends when its input does."""

import hashlib
import sys

import torch

if __name__ == "__main__":
    torch.manual_seed(0)
    data = torch.randint(256, (64, 10_007), dtype=torch.uint8)
    loader = torch.utils.data.DataLoader(data, 8, shuffle=True, pin_memory=True, num_workers=2)
    digest = hashlib.sha256()
    for batch in loader:
        assert batch.is_pinned()
        digest.update(batch.to("cuda", non_blocking=True).cpu().numpy())
    print("result", digest.hexdigest(), flush=True)
    sys.stdin.read()
