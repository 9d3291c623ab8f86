"""The CPU route's thread count, which a process reads once."""

import os
import subprocess
import sys

DIGEST_OF_A_TRAINING_STEP = """
import hashlib, torch, sennit
torch.manual_seed(0)
shapes = [(1, 300, 2, 24)] * 2 + [(1, 300, 6, 24)] * 2 + [(1, 300, 6), (6,), (6, 24)]
*rows, A_log, dt_bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
o, _ = sennit.chunk_kda(
    *rows, A_log=A_log, dt_bias=dt_bias, cu_seqlens=torch.tensor([0, 1, 70, 70, 200, 300]),
    use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
)
results = [o.detach(), *torch.autograd.grad(o, inputs, torch.randn_like(o))]
assert all(result.isfinite().all() for result in results)
print(hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest())
"""


def run(threads):
    command = [sys.executable, "-c", DIGEST_OF_A_TRAINING_STEP]
    environment = {**os.environ, "SENNIT_NUM_THREADS": threads}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_the_number_of_threads_changes_no_bit():
    one, five = run("1"), run("5")
    assert one.returncode == 0, one.stderr
    assert one.stdout == five.stdout


def test_a_bad_number_of_threads_is_refused():
    assert 'ValueError: SENNIT_NUM_THREADS is "0"' in run("0").stderr
