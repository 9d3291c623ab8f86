"""The loss of a fused model keeps no logits, and whoever reads them gets the plain model's."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers

import sennit.hf
from hf.cases import assert_equal_in_fp32, assert_same_logits, operations, patched, plain, tokens
from sennit.hf._fused import FUSED
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

IDS = tokens(2, 48)


def gradients(model, loss):
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"logits": loss.detach()}


def is_lazy(logits):
    return type(logits) is not torch.Tensor and logits.value is None


LOSSES = {
    "labels": {},
    "ignored labels": {"labels": IDS.masked_fill(IDS % 3 == 0, -100)},
    "another ignore_index": {"ignore_index": int(IDS[0, 5])},
    "shift_labels": {"shift_labels": IDS.masked_fill(IDS % 4 == 0, -100)},
    "num_items_in_batch": {"num_items_in_batch": torch.tensor(300)},
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("kind", LOSSES)
def test_the_loss_and_its_gradients_equal_the_plain_models(name, kind, device):
    inputs = {"input_ids": IDS, "labels": IDS} | LOSSES[kind]
    inputs = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    inputs |= {"output_router_logits": True} if name == "qwen3_5_moe" else {}
    model, before = patched(name, device), plain(name, device)
    output = model(**inputs)
    got = gradients(model, 0.3 * output.loss)
    assert is_lazy(output.logits)
    assert_equal_in_fp32(got, gradients(before, 0.3 * before(**inputs).loss))


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_second_loss_on_the_logits_and_accumulation(name, device):
    def accumulated(model):
        for input_ids in IDS.to(device), IDS.flip(1).to(device):
            output = model(input_ids, labels=input_ids)
            found = gradients(model, output.loss + output.logits.float().logsumexp(-1).mean())
        return found

    assert_equal_in_fp32(accumulated(patched(name, device)), accumulated(plain(name, device)))


def test_under_autocast_over_fp32_weights(device):
    def lowered(model):
        with torch.autocast(device, torch.bfloat16):
            output = model(IDS.to(device), labels=IDS.to(device))
        found = gradients(model, output.loss)
        assert output.logits.dtype == torch.bfloat16
        return found | {"logits": output.logits.detach()}

    want = lowered(plain("llama", device))
    assert_within(lowered(patched("llama", device)), want, dict.fromkeys(want, 5e-2))


def test_the_logits_are_those_of_the_forward_even_after_a_step():
    model = patched("llama")
    output = model(IDS, labels=IDS)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    assert is_lazy(output.logits)
    assert_same_logits(output.logits, plain("llama")(IDS).logits)


READERS = {
    "tolist": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(np.asarray(x)),
    "DLPack": torch.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": copy.deepcopy,
    "cast": lambda x: x.double(),
    "in place": lambda x: x.mul_(2) / 2,
    "our own function": lambda x: sennit.sqrelu(x).sqrt() - sennit.sqrelu(-x).sqrt(),
    "a compiled function": torch.compile(lambda x: x + 0, backend="eager"),
}


@pytest.mark.parametrize("reader", READERS)
@torch.no_grad()
def test_every_way_to_read_the_logits(reader):
    logits = patched("llama")(IDS, labels=IDS).logits
    assert is_lazy(logits)
    assert_same_logits(READERS[reader](logits), plain("llama")(IDS).logits)
    assert logits.data_ptr()
    assert "tensor([[[" in repr(logits)


def test_retain_grad_names_the_option_that_allows_it():
    logits = patched("llama")(IDS, labels=IDS).logits
    for use in (
        logits.retain_grad,
        lambda: logits.register_hook(print),
        lambda: logits.transpose_(0, 1),
    ):
        with pytest.raises(RuntimeError, match="lazy_logits=False"):
            use()
    found = []
    for model in sennit.hf.patch(plain("llama"), lazy_logits=False), plain("llama"):
        output = model(IDS, labels=IDS)
        output.logits.retain_grad()
        output.loss.backward()
        found.append(output.logits.grad)
    assert_same_logits(*found)


def test_a_frozen_head_that_was_overwritten_gives_no_logits():
    model = patched("llama")
    model.lm_head.requires_grad_(False)
    logits = model(IDS, labels=IDS).logits
    model.lm_head.weight.data.mul_(0.5)
    with pytest.raises(RuntimeError, match="overwritten since"):
        logits.sum()


def test_a_hook_on_the_head_and_a_users_loss_are_kept():
    def hooked(model):
        model.lm_head.register_forward_hook(lambda module, inputs, output: 0.5 * output)
        return gradients(model, model(IDS, labels=IDS).loss)

    assert_equal_in_fp32(hooked(patched("llama")), hooked(plain("llama")))
    for patch_first in False, True:
        model = patched("llama") if patch_first else plain("llama")
        model.loss_function = own = lambda logits, labels, vocab_size: logits.mean()
        with sennit.trace() as calls:
            output = sennit.hf.patch(model)(IDS, labels=IDS)
        assert output.loss == output.logits.mean()
        assert not any("entropy" in op for op in operations(calls))
        assert sennit.hf.unpatch(model).loss_function is own


def test_logits_are_real_without_labels_and_for_a_few_tokens():
    model = patched("llama")
    assert type(model(IDS).logits) is type(model(IDS[:, :8], labels=IDS[:, :8]).logits)
    assert type(model(IDS).logits) is torch.Tensor


def test_logits_that_were_first_read_in_inference_mode_or_assigned_to():
    logits, want = patched("llama")(IDS, labels=IDS).logits, plain("llama")(IDS).logits
    with torch.inference_mode():
        logits.sum()
    assert_same_logits(logits[:, :-1], want[:, :-1])
    logits.data = 2 * logits.data
    assert_same_logits(logits, 2 * want)


def test_a_model_that_takes_its_loss_on_other_targets_than_it_was_given():
    class TwoAhead(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            ahead = torch.nn.functional.pad(labels[:, 2:], (0, 2), value=-100)
            return self.loss_function(logits, labels, logits.shape[-1], shift_labels=ahead)

    model, labels = plain("llama"), IDS.masked_fill(torch.arange(48) < 20, -100)
    model.__class__ = TwoAhead
    want = model(IDS, labels)
    torch.testing.assert_close(sennit.hf.patch(model)(IDS, labels), want)
