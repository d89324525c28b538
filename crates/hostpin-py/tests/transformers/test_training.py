"""Training code from `transformers` and PyTorch gives the same results with hostpin as without."""

import contextlib

import pytest

import torch
import transformers
from fresh import fresh
from saved_bytes import assert_budgets_are_met, moved
from small_models import MODELS, VOCABULARY, gpt2, llama


@pytest.mark.parametrize("name", MODELS)
@fresh()
def test_a_model_meets_each_budget_and_moves_only_the_excess(name):
    assert_budgets_are_met(*MODELS[name]())


def train(folder, context, resume=None, **options):
    """Runs a `Trainer`. Gives its losses, and the files of its checkpoints that hold state."""

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, *arguments, **keywords):
            pinned.add(inputs["input_ids"].is_pinned())
            with context:
                return super().compute_loss(model, inputs, *arguments, **keywords)

    torch.manual_seed(0)
    model, pinned = gpt2()[0], set()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (32, 32))]
    steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, report_to=[], disable_tqdm=True, **steps, **options
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    names = ("model.safetensors", "optimizer.pt", "scheduler.pt")
    return losses, [(folder / "checkpoint-4" / name).read_bytes() for name in names], pinned


@fresh()
def test_a_trainer_gives_the_same_losses_and_files(tmp_path):
    import hostpin.torch

    ways = [{}, {"activation_checkpointing": True, "dataloader_num_workers": 1}]
    plain = contextlib.nullcontext()
    expected = [train(tmp_path / f"stock{at}", plain, **way) for at, way in enumerate(ways)]
    assert hostpin.torch.install(placeholder=True)
    for at, (way, (losses, files, pinned)) in enumerate(zip(ways, expected, strict=True)):
        offload = hostpin.torch.offload_activations(budget="2MiB" if at == 0 else None)
        assert train(tmp_path / f"ours{at}", offload, **way) == (losses, files, {True})
        assert len(set(losses)) == 4 and pinned == {False} and moved(offload) > 0
    resumed = train(tmp_path / "resumed", offload, str(tmp_path / "ours0/checkpoint-2"))
    assert resumed[0] == expected[0][0] and resumed[1][0] == expected[0][1][0]


def checkpointed(model, loss_of):
    model.activation_checkpointing_enable()
    return loss_of


def autocast(_, loss_of):
    return torch.autocast("cpu", torch.bfloat16)(loss_of)


def compiled(model, loss_of):
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    model.config.use_cache = False
    return loss_of


@pytest.mark.parametrize("prepare", ["checkpointed", "autocast", "compiled"])
@fresh()
def test_a_loop_gives_the_same_losses_and_asynchronous_checkpoints(prepare, tmp_path):
    import torch.distributed.checkpoint as checkpoints

    import hostpin.torch

    def run(name, context):
        torch.manual_seed(0)
        model, loss_of, inputs = llama()
        loss_of, optimizer = (
            globals()[prepare](model, loss_of),
            torch.optim.AdamW(model.parameters()),
        )
        losses, saves = [], []
        for step in range(3):
            with context:
                loss = loss_of(*inputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            folder = tmp_path / f"{name}{step}"
            saves.append((folder, checkpoints.async_save(model.state_dict(), checkpoint_id=folder)))
        return losses, [done.result() and (at / "__0_0.distcp").read_bytes() for at, done in saves]

    expected = run("stock", contextlib.nullcontext())
    assert len(set(expected[0])) == len(set(expected[1])) == 3
    assert hostpin.torch.install(placeholder=True)
    for budget in (None, "128KiB" if prepare == "checkpointed" else "1.5MiB"):
        offload = hostpin.torch.offload_activations(budget=budget)
        assert run(f"ours{budget}", offload) == expected and moved(offload) > 0
