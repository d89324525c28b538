"""Tells apart the builds of PyTorch that all call their devices ``cuda``."""

import torch


def cuda_driver() -> str:
    """The driver behind ``torch.cuda``."""
    if hasattr(torch, "supa") and torch.supa.is_available():
        return "supa"
    if getattr(torch.version, "maca", None):
        return "maca"
    return "rocm" if torch.version.hip else "cuda"
