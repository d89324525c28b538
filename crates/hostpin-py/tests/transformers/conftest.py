"""Imports `transformers` once, in the process that these tests are forked from."""

import multiprocessing

import fresh

_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "resnet")]
multiprocessing.set_forkserver_preload([*fresh.PRELOADED, "transformers.trainer", *_MODELS])
