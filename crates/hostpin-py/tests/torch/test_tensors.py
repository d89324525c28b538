"""Pinned tensors with no compiler: empty, pin, register and is_pinned."""

import copy
import gc
import io
import os

import pytest

import support
import torch
from fresh import fresh
from support import KIB, MIB

DTYPES = [
    dtype
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    if "qint" not in str(dtype) and "quint" not in str(dtype)
]


def in_use():
    import hostpin

    return sum(hostpin.stats()["tags"].values())


def layouts():
    block = torch.randn(4, 6, 8, 10)
    return [
        block.permute(2, 0, 3, 1),
        block.contiguous(memory_format=torch.channels_last),
        block[1:, ::2, 3:, 1::3].transpose(0, 3),
        block[0, 0, :, :1].expand(8, 7),
        block[2, 2, 2, 2],
        torch.view_as_complex(block.view(-1, 2)).conj(),
    ]


@fresh(CXX="no-such-compiler")
def test_every_dtype_can_be_allocated_copied_and_registered():
    import hostpin.torch as ht

    assert len(DTYPES) > 30
    for dtype in DTYPES:
        made = ht.empty(3, 5, dtype=dtype)
        assert (made.dtype, made.shape, ht.is_pinned(made)) == (dtype, (3, 5), True)
        bits = torch.randint(0, 2, (3, 5 * dtype.itemsize), dtype=torch.uint8)
        source = bits.clone().view(dtype)
        pinned = ht.pin(source)
        assert pinned.dtype == dtype and ht.is_pinned(pinned)
        assert ht.register(source) is source and ht.is_pinned(source)
        assert torch.equal(pinned.view(torch.uint8), bits)
        assert torch.equal(source.view(torch.uint8), bits)
    quantized = torch.quantize_per_tensor(torch.ones(64), 0.5, 0, torch.qint8)
    assert ht.is_pinned(ht.register(quantized)) and quantized.dequantize().eq(1).all()


@fresh()
def test_sizes_are_given_as_to_pytorch():
    import hostpin.torch as ht

    for size in [(7,), (2, 3), ((2, 3),), ([2, 3],), (torch.Size([4]),), ((),), (0, 5)]:
        ours, theirs = ht.empty(*size), torch.empty(*size)
        assert (ours.shape, ours.stride(), ours.dtype) == (
            theirs.shape,
            theirs.stride(),
            theirs.dtype,
        )
    assert ht.empty(2, 3, strides=(1, 2)).stride() == (1, 2)
    torch.set_default_dtype(torch.float64)
    assert ht.empty(1).dtype == torch.float64


@fresh()
def test_pin_lays_out_its_copy_as_clone_does():
    import hostpin.torch as ht

    for source in layouts():
        pinned = ht.pin(source)
        assert torch.equal(pinned, source) and pinned.stride() == source.clone().stride()
        assert ht.is_pinned(pinned) and not ht.is_pinned(source)
    weight = torch.ones(4, requires_grad=True)
    (3 * ht.pin(weight)).sum().backward()
    assert weight.grad.eq(3).all()


@fresh()
def test_memory_lives_until_its_last_alias_dies():
    import hostpin.torch as ht

    for alias in (
        lambda t: t[5:],
        lambda t: t.data,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
    ):
        kept = alias(ht.empty(1000, tag="mine"))
        assert in_use() == 4000
        del kept
        assert in_use() == 0


@fresh()
def test_a_host_tensor_behaves_as_any_other():
    import hostpin.torch as ht

    source = torch.randn(4, 4)
    pinned = ht.pin(source)
    assert type(pinned + 1) is torch.Tensor and type(pinned.clone()) is torch.Tensor
    assert all(
        type(view) is ht.HostTensor for view in (pinned.T, *pinned.split(2), pinned.detach())
    )
    assert f"{pinned[0, 0]:.2f}" == f"{source[0, 0]:.2f}" and "[[" in repr(pinned)
    file = io.BytesIO()
    torch.save({"w": pinned}, file)
    assert b"hostpin" not in file.getvalue()
    file.seek(0)
    assert torch.equal(torch.load(file)["w"], source)
    copies = copy.deepcopy([pinned[index] for index in range(4)])
    assert torch.equal(torch.stack(copies), source) and not ht.is_pinned(copies[0])
    parameter = torch.nn.Parameter(pinned)
    (parameter * 2).sum().backward()
    assert isinstance(parameter, torch.nn.Parameter) and parameter.grad.eq(2).all()
    assert isinstance(copy.deepcopy(parameter), torch.nn.Parameter)
    assert torch.equal(torch.compile(lambda t: t * 2, backend="eager")(pinned), source * 2)
    batches = torch.utils.data.DataLoader(pinned, batch_size=None, num_workers=1)
    assert torch.equal(torch.stack(list(batches)), source)


@fresh()
def test_bad_arguments_are_named():
    import hostpin
    import hostpin.torch as ht

    for call, kind, words in [
        (lambda: ht.empty(-1), hostpin.InvalidInputError, "-1"),
        (lambda: ht.empty(1 << 40, 1 << 40), hostpin.InvalidInputError, "too large"),
        (lambda: ht.empty(4, dtype="float32"), TypeError, "torch.dtype"),
        (lambda: ht.empty(4, dtype=torch.qint8), hostpin.InvalidInputError, "register it"),
        (lambda: ht.pin([1.0]), TypeError, "list"),
        (lambda: ht.pin(torch.eye(2).to_sparse()), hostpin.InvalidInputError, "sparse"),
        (lambda: ht.register(torch.ones(2, device="meta")), hostpin.InvalidInputError, "meta"),
        (lambda: ht.unregister(torch.ones(2)), hostpin.NotRegisteredError, "register"),
        (lambda: ht.record_stream(torch.ones(2)), hostpin.InvalidInputError, "not from"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert in_use() == 0


@fresh(simulated=True)
def test_empty_tensors_reach_no_driver():
    import hostpin.torch as ht

    nothing = torch.ones(0, 3)
    for tensor in (ht.empty(0, 3), ht.pin(nothing), ht.register(nothing)):
        assert tensor.shape == (0, 3) and not ht.is_pinned(tensor)
    ht.unregister(nothing)
    assert support.Sim("cuda")["calls:register"] == 0


@fresh(memlock=MIB)
def test_memory_beyond_the_limit_works_and_is_not_called_pinned():
    import hostpin.torch as ht

    for tensor in (ht.pin(torch.ones(MIB)), ht.register(torch.ones(MIB))):
        assert tensor.eq(1).all() and not ht.is_pinned(tensor)


@fresh(simulated=True)
def test_a_tensor_with_a_gap_in_its_pinning_is_not_pinned():
    import hostpin
    import hostpin.torch as ht

    tensor, gpu = torch.zeros(3, 64 * KIB, dtype=torch.uint8), hostpin.Accelerator.auto()
    ends = [gpu.register(tensor[row].numpy()) for row in (0, 2)]
    assert ht.is_pinned(tensor[2]) and not ht.is_pinned(tensor)
    with gpu.register(tensor[1].numpy()):
        assert ht.is_pinned(tensor)
    del ends


@fresh(simulated=True)
def test_registration_is_in_place_and_ends_with_the_storage():
    import hostpin.torch as ht

    sim = support.Sim("cuda")
    whole = torch.arange(50_000.0).view(500, 100)
    address, view = whole.data_ptr(), whole[3:, ::7].T
    ht.register(view), ht.register(whole)
    assert whole.data_ptr() == address and ht.is_pinned(whole) and sim["registrations"] == 1
    ht.unregister(whole)
    assert not ht.is_pinned(view) and sim["registrations"] == 0
    ht.register(view)
    del whole
    assert ht.is_pinned(view) and view[1, 0] == 307
    del view
    support.wait_until(lambda: sim["registrations"] == 0)


@pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"),
    reason="this PyTorch cannot hand over a storage's allocation",
)
@fresh(simulated=True)
def test_a_registered_storage_that_moves_leaves_nothing_dangling():
    import hostpin.torch as ht

    sim = support.Sim("cuda")
    tensor = ht.register(torch.ones(MIB))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    tensor.share_memory_()
    assert not ht.is_pinned(tensor)
    ht.register(tensor)
    assert tensor.is_shared() and ht.is_pinned(tensor) and tensor.eq(1).all()
    assert sim["registrations"] == 1
    del tensor
    assert sim["registrations"] == 0


@fresh(simulated=True)
def test_a_failed_unregistration_can_be_repeated():
    import hostpin
    import hostpin.torch as ht

    sim, tensor = support.Sim("cuda"), ht.register(torch.ones(MIB))
    sim.set("fail:unregister@1=invalid_value")
    with pytest.raises(hostpin.DriverError):
        ht.unregister(tensor)
    assert ht.is_pinned(tensor)
    ht.unregister(tensor)
    assert sim["registrations"] == 0 and tensor.eq(1).all()


@fresh(simulated=True)
def test_a_tensor_inside_a_pinned_file_is_pinned_without_a_copy():
    import hostpin
    import hostpin.torch as ht

    region = hostpin.Accelerator.auto().region(hostpin.Backing.memfd(MIB))
    weight = torch.from_dlpack(region.view((16, 16), "bfloat16", offset=4104))
    os.pwrite(region.fd, b"\x80\x3f", 4104)
    assert weight[0, 0] == 1 and ht.is_pinned(weight)


@fresh(simulated=True, HOSTPIN_SIM="abort_after_fork")
def test_a_forked_worker_asks_reads_and_drops_without_calling_the_vendor():
    import hostpin.torch as ht

    held = [ht.pin(torch.ones(MIB)), ht.register(torch.ones(MIB))]

    def child():
        assert all(tensor[-1] == 1 and not ht.is_pinned(tensor) for tensor in held)
        held.clear()
        gc.collect(0)

    assert support.in_forked_child(child) == 0
    assert all(map(ht.is_pinned, held))
