"""Activation offload: on the CPU through the host driver, and on the stand-in device."""

import contextlib
import json
import sys
import weakref

import pytest

import support
import torch
from fresh import fresh
from support import KIB
from torch import nn


def train(offload):
    """Every gradient of three steps of an encoder and decoder, with dropout."""
    torch.manual_seed(1)
    embed, head = nn.Embedding(100, 64), nn.Linear(64, 100)
    body = nn.Transformer(64, 4, 2, 2, 128, batch_first=True)
    parameters = list(nn.ModuleList([embed, body, head]).parameters())
    optimizer, gradients = torch.optim.AdamW(parameters), []
    for length in (12, 17, 12):
        tokens = torch.randint(100, (4, length))
        mask = body.generate_square_subsequent_mask(length)
        with offload:
            logits = head(body(embed(tokens), embed(tokens), tgt_mask=mask))
            loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens)
        getattr(offload, "synchronize", list)()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        gradients += [parameter.grad for parameter in parameters]
    return gradients


def assert_identical(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for one, other in zip(ours, theirs, strict=True):
        assert torch.equal(one.cpu().view(torch.int32), other.cpu().view(torch.int32))


@pytest.mark.parametrize("pin_memory", [True, False])
@fresh(CXX="no-such-compiler")
def test_a_transformer_gets_identical_gradients_through_host_memory(pin_memory):
    import hostpin.torch

    offload = hostpin.torch.offload_activations(pin_memory)
    assert_identical(train(offload), train(contextlib.nullcontext()))
    stats = offload.stats()["cpu"]
    pool = stats["pool"]
    assert stats["offloads"]["bytes"] == stats["prefetches"]["bytes"] > 3000 * KIB
    assert pool["requested"]["peak"] > 1000 * KIB and pool["requested"]["current"] == 0
    assert pool["pageable"]["peak"] == (0 if pin_memory else pool["held"]["peak"])
    assert (support.status_bytes("VmLck") > 0) == pin_memory


def gradients_of(step, context):
    torch.manual_seed(2)
    with context:
        loss, leaves = step()
    getattr(context, "synchronize", list)()
    return torch.autograd.grad(loss, leaves)


def convolution():
    layer = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    image = torch.randn(2, 8, 20, 20).contiguous(memory_format=torch.channels_last)
    net = nn.Sequential(layer, nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    return net(image).square().sum(), list(net.parameters())


def recurrent():
    """Its gates are parts of one storage, each written in place with its own count of writes."""
    cells = nn.ModuleList([nn.LSTMCell(64, 64), nn.GRUCell(64, 64)])
    return cells[1](cells[0](torch.randn(16, 64))[0]).sum(), list(cells.parameters())


def odd_views():
    leaf = torch.randn(96, 96, requires_grad=True)
    x = leaf * 2
    views = (x[3:40, 5:], x[:, 7], x[50].expand(9, 96), x.T[1::2], x[90:], x.view(-1)[1:])
    spectrum = torch.view_as_complex(x.view(-1, 2))
    views += (spectrum.conj().imag,)
    return sum(view.sin().sum() for view in views) + (spectrum.conj() * spectrum).real.sum(), [leaf]


def mixed_precision():
    net = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    with torch.autocast("cpu", torch.bfloat16):
        return net(torch.randn(32, 64)).float().square().sum(), list(net.parameters())


def checkpointed():
    layer = nn.Linear(64, 64)
    hidden = layer(torch.randn(32, 64))
    hidden = torch.utils.checkpoint.checkpoint(
        lambda x: layer(x).tanh(), hidden, use_reentrant=False
    )
    return hidden.square().sum(), list(layer.parameters())


def second_order():
    leaf = torch.randn(64, 64, requires_grad=True)
    (slope,) = torch.autograd.grad((leaf * 2).tanh().sum(), leaf, create_graph=True)
    return slope.square().sum(), [leaf]


@fresh()
def test_awkward_layouts_and_uses_get_identical_gradients():
    from hostpin.torch import offload_activations

    for step in (convolution, recurrent, odd_views, mixed_precision, checkpointed, second_order):
        offload = offload_activations(min_bytes=0, tag=step.__name__)
        assert_identical(gradients_of(step, offload), gradients_of(step, contextlib.nullcontext()))
        assert offload.stats()["cpu"]["prefetches"]["bytes"] > 0


@fresh()
def test_a_storage_is_freed_and_moves_once_and_parameters_and_small_tensors_stay():
    from hostpin.torch import offload_activations

    weight = nn.Parameter(torch.randn(64, 96))
    with offload_activations() as offload:
        joined = torch.randn(64, 64) @ weight
        query, key, value = joined.chunk(3, dim=1)
        loss = (query * key).sum() + value.sin().sum() + weight.T.cos().mean().exp()
    storage = weakref.ref(joined.untyped_storage())
    del joined, query, key, value
    offload.synchronize()
    assert storage() is None
    assert offload.stats()["cpu"]["offloads"]["bytes"] == 4 * (64 * 64 + 64 * 96)
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert_identical(torch.autograd.grad(loss, weight), [first])


HOLDERS = {
    "itself": lambda tensor: tensor,
    "a view": lambda tensor: tensor[1:],
    "an alias": torch.Tensor.detach,
    "its storage": torch.Tensor.untyped_storage,
    "an array": lambda tensor: tensor.detach().numpy(),
}


@fresh()
def test_a_tensor_moves_only_once_nothing_else_keeps_it():
    from hostpin.torch import offload_activations

    for name, hold in HOLDERS.items():
        with offload_activations() as offload:
            result = torch.ones(KIB, requires_grad=True).exp()
            cache, loss = hold(result), result.sum()
            del result
        offload.synchronize()
        assert offload.own_stats()["cpu"]["offloads"]["bytes"] == 0, name
        del cache
        offload.synchronize()
        assert offload.own_stats()["cpu"]["offloads"]["bytes"] == 4 * KIB, name
        loss.backward()
    lent = bytearray(4 * KIB)
    with offload_activations() as offload:
        loss = torch.frombuffer(lent, dtype=torch.float32) * torch.ones(KIB, requires_grad=True)
    assert offload.own_stats()["cpu"]["offloads"]["bytes"] == 0


@fresh()
def test_many_buffers_stay_and_hide_no_activation():
    from hostpin.torch import offload_activations

    buffers, leaf = [torch.randn(KIB) for _ in range(50)], torch.ones(KIB, requires_grad=True)
    with offload_activations() as offload:
        cache = [leaf.exp() for _ in range(30)]
        hidden = sum(cache)
        for number, buffer in enumerate(buffers):
            hidden = hidden * buffer
            if number == 25:
                cache.clear()
        assert offload.own_stats()["cpu"]["offloads"]["count"] == 30
    assert offload.own_stats()["cpu"]["offloads"]["count"] == 30


@fresh()
def test_a_context_for_each_layer_moves_each_input_once_and_has_its_own_figures():
    from hostpin.torch import offload_activations

    hidden, contexts = torch.ones(KIB, requires_grad=True) * 2, []
    for _ in range(4):
        with offload_activations() as offload:
            hidden = hidden.sin().exp()
        contexts.append(offload)
    assert [it.own_stats()["cpu"]["offloads"]["count"] for it in contexts] == [2, 1, 1, 0]
    assert [it.stats()["cpu"]["offloads"]["count"] for it in contexts] == [4] * 4


@fresh()
def test_compiled_code_gets_identical_gradients_in_and_around_the_context():
    from hostpin.torch import offload_activations

    layer, batch = nn.Linear(64, 64), torch.randn(32, 64)

    def broken(hidden):
        for _ in range(3):
            hidden = layer(hidden).tanh()
            torch._dynamo.graph_break()
        return hidden.sum()

    def around(context):
        with context():
            return torch.compile(broken, backend="aot_eager")(batch)

    @torch.compile(backend="aot_eager")
    def inside(context):
        with context():
            return layer(layer(layer(batch).tanh()).tanh()).tanh().sum()

    def moved():
        return offload.stats()["cpu"]["prefetches"]["bytes"]

    expected, offload = torch.autograd.grad(broken(batch), layer.weight), offload_activations()
    for step in (around, inside):
        for context in (lambda: offload, offload_activations):
            before = moved() if offload.stats() else 0
            assert_identical(torch.autograd.grad(step(context), layer.weight), expected)
            assert moved() - before == 3 * batch.nbytes


@fresh()
def test_a_parameter_that_is_sharded_between_the_passes_is_freed_and_read_anew():
    from hostpin.torch import offload_activations

    weight, batch = nn.Parameter(torch.ones(KIB)), torch.ones(KIB, requires_grad=True)
    with offload_activations():
        loss = (batch * weight).sum()
    gathered = weakref.ref(weight.untyped_storage())
    weight.data = torch.full((KIB,), 2.0)
    assert gathered() is None
    assert torch.autograd.grad(loss, batch)[0].eq(2).all()


@fresh()
def test_writing_to_a_saved_tensor_is_still_an_error():
    from hostpin.torch import offload_activations

    for size in (4, 4096):
        with offload_activations():
            saved = torch.randn(size, requires_grad=True).exp()
        saved[1:].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


@fresh()
def test_steps_reuse_their_memory_and_an_abandoned_one_leaves_none():
    from hostpin.torch import offload_activations

    slabs = set()
    for _ in range(4):
        with contextlib.suppress(KeyError), offload_activations() as offload:
            loss = torch.randn(64 * KIB, requires_grad=True).exp().sin().sum()
            raise KeyError
        offload.synchronize()
        del loss
        pool = offload.stats()["cpu"]["pool"]
        assert pool["requested"]["current"] == 0 < pool["allocations"]
        slabs.add(pool["slabs_pinned"])
    assert len(slabs) == 1


def settings(config):
    from hostpin.torch import offload_activations

    offload = offload_activations.from_deepspeed(config)
    return offload.enabled, offload.pin_memory


@fresh()
def test_a_whole_deepspeed_configuration_is_followed(tmp_path):
    from hostpin.torch import offload_activations

    rest = {"train_batch_size": "auto", "zero_optimization": {"stage": 3, "sub_group_size": 1e9}}
    on = {"deepcompile": True, "offload_activation": True}
    assert settings(rest) == settings(rest | {"compile": None}) == (False, True)
    assert settings(rest | {"compile": on}) == (True, True)
    assert settings({"compile": on | {"offload_activation_pin_memory": "auto"}}) == (True, True)
    config = rest | {"compile": on | {"offload_activation_pin_memory": False}}
    file, text = tmp_path / "ds config.json", json.dumps(config, indent=2)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(text, encoding, newline="\r\n")
        assert settings(file) == settings(str(file)) == (True, False)
    file.write_text(text.replace("{", "{ // für ZeRO", 1).replace("false", "false,"), "cp1252")
    assert settings(file) == (True, False)
    for source, moved in ((rest, []), (config, ["cpu"])):
        with offload_activations.from_deepspeed(source, min_bytes=1) as offload:
            torch.ones(4, requires_grad=True).exp()
        assert list(offload.stats()) == moved


@fresh()
def test_a_bad_configuration_is_named(tmp_path):
    import hostpin

    file = tmp_path / "bad.json"
    with pytest.raises(hostpin.OsError, match=r"bad\.json: No such file"):
        settings(file)
    for text, words in [
        ("", "line 1"),
        ('{"compile": {"offload_activation": true', "line 1"),
        ("[]", "does not hold an object"),
        ("[" * 100_000, "recursion"),
        (" " * (17 << 20), "over 16 MiB"),
        ('{"compile": true}', "compile must be an object"),
        (
            '{"compile": {"offload_activation": "maybe"}}',
            "offload_activation must be true or false",
        ),
    ]:
        file.write_text(text)
        with pytest.raises(hostpin.InvalidSettingError, match=words):
            settings(file)
    assert "deepspeed" not in sys.modules
    with pytest.raises(TypeError, match="from_deepspeed"):
        hostpin.torch.offload_activations({"compile": {}})


@fresh()
def test_a_write_to_a_restored_tensor_is_noticed_by_its_other_users():
    from hostpin.torch import offload_activations

    class Overwrites(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            context.save_for_backward(value)
            return value.square() / 2

        @staticmethod
        def backward(context, gradient):
            return context.saved_tensors[0].mul_(gradient)

    with offload_activations():
        loss = (Overwrites.apply(torch.zeros(1024, requires_grad=True).exp()) * 3).sum()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
