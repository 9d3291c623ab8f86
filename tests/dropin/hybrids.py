"""transformers' hybrids, unpatched, on the drop-in alone. It runs in a process of its own."""

import copy
import importlib

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.utils import import_utils

import sennit.dropin
import sennit.hf
from support.checks import assert_within

# One of each set of calls that the families make.
NAMES = "qwen3_5", "olmo_hybrid", "kimi_linear", "mamba2", "nemotron_h", "falcon_h1", "lfm2"


def run(cases, model, device="cpu"):
    """Training, and then a padded prefill and three steps of decoding."""
    tokens, mask = cases.tokens(2, 70, device), cases.padding([(0, 0), (9, 0)], 70, device)
    results, cache, logits = cases.train(model.to(device), tokens, use_cache=False), None, []
    with torch.no_grad():
        for start, end in (0, 67), (67, 68), (68, 69), (69, 70):
            seen = None if start and model.config.model_type == "mamba2" else mask[:, :end]
            out, cache = cases.on_cache(
                model.eval(), cache, tokens[:, start:end], attention_mask=seen
            )
            logits.append(out)
    results["decoded"] = torch.cat(logits, 1)[mask.bool()]
    return {name: x.to("cpu", copy=True) for name, x in results.items()}


def assert_alike(got, want):
    assert_within(got, want, dict.fromkeys(want, 1e-3) | {"logits": 1e-4, "decoded": 1e-4})


def install_late():
    """transformers has already looked for the packages, and one model has chosen its functions."""
    importlib.import_module("transformers.models.bamba.modeling_bamba")
    import_utils.is_flash_attn_2_available()
    with pytest.warns(RuntimeWarning, match=r"unchanged: transformers\.models\.bamba\.modeling_"):
        sennit.dropin.install("fla", "mamba_ssm", "causal_conv1d", "flash_attn")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
        assert import_utils.is_flash_attn_2_available()
        assert import_utils.is_flash_linear_attention_available()
        assert import_utils.is_mamba_2_ssm_available()


def main():
    torch.set_num_threads(1)
    install_late()
    # Newer versions hand these packages only the tensors of a GPU.
    getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
    from hf import cases
    from sennit._cli.bench.training import on_path

    cases.PLAIN_PATHS.close()
    for name in NAMES:
        # In 5.17 Mamba-2's own norm has one group, though it asks the fused call for all of them.
        model = cases.build(name, **{"n_groups": 1} if name == "mamba2" else {})
        with on_path(name, None), sennit.trace() as calls:
            want = run(cases, copy.deepcopy(model))
        assert not calls
        expected = {"causal_conv1d_fn_backward", "causal_conv1d_update", *cases.MODELS[name][2]}
        if name != "mamba2":
            model.config._attn_implementation = "flash_attention_2"
            expected |= {"flash_attn_func_backward", "flash_attn_varlen_func"}
        for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
            with sennit.trace() as calls:
                assert_alike(run(cases, model, device), want)
            assert expected <= cases.operations(calls), (name, cases.operations(calls))
    assert_alike(run(cases, sennit.hf.patch(cases.plain(name))), want)
