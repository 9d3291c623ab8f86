"""Long runs hold no more memory than short ones, and running out of it does no harm."""

import gc
import os
import subprocess
from pathlib import Path
from random import Random

import pytest
import torch

import sennit
from support.checks import assert_same_bits

TOKENS, HEADS, SIZE = 2048, 4, 128
MIB = 2**20


def training_step(x, cut):
    """Every mixer in a row, on two packed sequences. Returns the gradient of x [1, T, channels]."""
    x, tokens = x.detach().requires_grad_(), x.shape[1]
    ids = (torch.arange(tokens, device=x.device) >= cut).int()[None]
    offsets = (torch.arange(3, device=x.device, dtype=torch.int32) * tokens).clamp(max=tokens)
    offsets[1:2].fill_(cut)
    ones = x.new_ones(HEADS * SIZE, 4)

    y = sennit.causal_conv1d_fn(x.mT, ones, seq_idx=ids, activation="silu").mT
    y = y.unflatten(2, (HEADS, SIZE))
    gate, options = y.sigmoid(), {"use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}
    step = gate[..., 0]
    y, _ = sennit.chunk_kda(y, y, y, -gate, step, **options)
    y, _ = sennit.chunk_gated_delta_rule(y, y, y, -step, step, **options)
    y = sennit.mamba_chunk_scan_combined(y, step, -ones[:HEADS, 0], y, y, 64, seq_idx=ids)[0]
    y = sennit.flash_attn_varlen_func(y, y, y, offsets, offsets, tokens, tokens, deterministic=True)
    y = sennit.rmsnorm_fn(y.flatten(1), ones[:, 0], None, x[0])
    return torch.autograd.grad(y, x, x[0].detach())[0]


def inputs(device, tokens=TOKENS):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, tokens, HEADS * SIZE, generator=generator).to(device, torch.bfloat16)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def driver_bytes():
    """All that this process holds on the GPU, in torch's allocator or not."""
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    used = dict(line.split(", ") for line in lines)
    if str(os.getpid()) not in used:
        pytest.skip("nvidia-smi does not list this process, as in some containers")
    return int(used[str(os.getpid())]) * MIB


@pytest.fixture
def one_thread():
    """Autograd's own thread would hold the last gradients for a moment after it returns them."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@pytest.mark.large
@pytest.mark.usefixtures("one_thread")
def test_thousands_of_steps_with_changing_lengths_leave_no_memory_behind(route, record_property):
    x, random = inputs(route.device), Random(0)
    finite = torch.ones((), dtype=torch.bool, device=route.device)

    def held_after(steps):
        for _ in range(steps):
            tokens = random.randint(1, TOKENS)
            finite.logical_and_(
                training_step(x[:, :tokens], random.randint(0, tokens)).isfinite().all()
            )
            del route.calls[1:]
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), driver_bytes(), resident_bytes()

    before = held_after(300)
    after = held_after(10_000 if route.name == "hopper" else 1000)
    tensors, driver, host = (b - a for a, b in zip(before, after, strict=True))
    record_property("growth", (tensors, driver, host))
    assert finite
    assert tensors <= 0
    assert driver <= 0
    assert host < 2 * MIB  # under 20 bytes a call, which is less than any allocation


@pytest.mark.large
@pytest.mark.usefixtures("one_thread")
def test_running_out_of_gpu_memory_anywhere_raises_and_the_next_step_works(route):
    x = inputs(route.device, 16 * TOKENS)
    want = {"dx": training_step(x, 1000)}
    total, failures = torch.cuda.get_device_properties(0).total_memory, 0
    for room in range(0, 8192 * MIB, 24 * MIB):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        try:
            training_step(x, 1000)
            break
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert_same_bits({"dx": training_step(x, 1000)}, want)
    assert 10 < failures < 300


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_a_result_larger_than_any_memory_raises_and_the_next_call_works(library):
    arrays = pytest.importorskip(library)
    row = arrays.ones(2**20, dtype="float32")
    with pytest.raises(MemoryError, match="bytes"):
        sennit.rmsnorm_fn(arrays.broadcast_to(row, (2**25, 2**20)), row, None)
    assert arrays.allclose(arrays.from_dlpack(sennit.rmsnorm_fn(row[None], row, None)), 1)
