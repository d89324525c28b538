"""A training step as a graph for the planner."""

import json

import pytest

import support
import torch
from fresh import fresh
from torch import nn


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), torch.randn(8, 64, 64)


@fresh()
def test_the_command_plans_an_exported_step_within_a_budget(tmp_path):
    import hostpin.torch

    graph = hostpin.torch.export_step(*encoder())
    file = tmp_path / "step.json"
    file.write_text(json.dumps(graph))
    budget = hostpin.plan(graph).peak_bytes // 2
    done = support.run_python("-m", "hostpin", "plan", file, "--budget", budget, "--json")
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert plan["peak_bytes"] <= budget
    turn = graph["backward_starts_at"]
    assert any(trip["away_from"] <= turn < trip["away_until"] for trip in plan["offloads"])


@fresh()
def test_sizes_and_flops_are_those_of_the_model():
    from hostpin.torch import export_step

    model = nn.Sequential(nn.Linear(10, 20, bias=False), nn.ReLU(inplace=True), nn.Linear(20, 5))
    graph = export_step(model, torch.randn(7, 10))
    sizes = {kind: [] for kind in ("input", "intermediate", "output")}
    for buffer in graph["buffers"]:
        sizes[buffer["kind"]].append(buffer["bytes"] // 4)
    assert sizes["input"] == [200, 100, 5, 70] and sorted(sizes["output"]) == [1, 5, 100, 200]
    forward = graph["nodes"][: graph["backward_starts_at"]]
    assert [node["flops"] for node in forward] == [2 * 7 * 200, 0, 2 * 7 * 100, 0]
    assert forward[1]["reads"] == forward[0]["writes"] and forward[1]["writes"] == []
    assert sum(node["flops"] for node in graph["nodes"]) == 2 * 7 * (2 * 200 + 3 * 100)


@fresh()
def test_the_planned_peak_is_close_to_what_pytorch_allocates():
    import hostpin.torch

    model, batch = encoder()
    planned = hostpin.plan(hostpin.torch.export_step(model, batch)).peak_bytes
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        model(batch).sum().backward()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    now = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        now += event.nbytes()
        peak = max(peak, now)
    assert planned == pytest.approx(peak, rel=0.1)


@fresh()
def test_a_step_too_large_for_memory_can_be_exported():
    import hostpin.torch

    batch = torch.zeros(1, 1024).expand(1 << 30, 1024)
    graph = hostpin.torch.export_step(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()), batch)
    assert hostpin.plan(graph).peak_bytes >= 4 << 40


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.layers[0].weight

    def forward(self, batch, *, branch):
        hidden = self.tied(self.layers(batch))
        return {"loss": hidden.mean() if not branch or hidden.sum() > 0 else hidden.sum()}


@fresh()
def test_values_are_used_only_on_request_and_the_model_is_left_as_it_was():
    import hostpin.torch
    from hostpin.torch import export_step

    model, batch = Branching(), torch.randn(4, 8)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    random = torch.get_rng_state()
    with pytest.raises(hostpin.UnsupportedError, match="run=True"):
        export_step(model, batch, {"branch": True})
    assert hostpin.plan(export_step(model, batch, {"branch": True}, run=True)).peak_bytes > 0
    traced, ran = (export_step(model, batch, {"branch": False}, run=run) for run in (False, True))
    assert hostpin.plan(traced).timeline == hostpin.plan(ran).timeline
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random, torch.get_rng_state())


@fresh()
def test_a_step_with_no_loss_or_nothing_to_train_is_refused():
    import hostpin.torch

    model, batch = nn.GRU(4, 4), torch.randn(3, 4)
    with pytest.raises(hostpin.InvalidInputError, match="loss="):
        hostpin.torch.export_step(model, batch)
    assert hostpin.torch.export_step(model, batch, loss=lambda output: output[0])["nodes"]
    with pytest.raises(hostpin.InvalidInputError, match="requires a gradient"):
        hostpin.torch.export_step(nn.Linear(4, 4).requires_grad_(False), batch)
