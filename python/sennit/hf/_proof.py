"""Runs a model to learn what its code does not tell us: is the patch right, and do rows leak?"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core.trace import trace
from . import _cache
from ._generate import Policy, wrap
from ._parts import Parts, find_parts, refusal
from ._twin import VOCABULARY, build_twin

_LENGTHS = 7, 2, 11
_LIMIT = 1e-3
# Their modules treat each token alone, apart from those that we replace or look for by class.
_KNOWN_PACKAGES = frozenset(
    {
        *("abc", "builtins", "typing", "torch", "transformers", "peft", "accelerate"),
        *("bitsandbytes", "torchao", "liger_kernel"),
    }
)

Install = Callable[[nn.Module], Any]

_proved: set[tuple[type, str, bool]] = set()
_tiers: dict[tuple[type, bool], set[str]] = {}


def prove(parts: Parts, install: Install, fuse: bool) -> None:
    """Raises unless a tiny twin gives the same results plain and patched."""
    import transformers

    model = _language_model(parts)
    version = transformers.__version__
    if (type(model), version, fuse) in _proved:
        return
    untested = f"sennit has not been tested with transformers {version}, and"
    newest = ".".join(map(str, _cache.NEWEST))
    advice = f"Update sennit, or install transformers {newest}"
    try:
        with _undisturbed():
            wrong = _first_difference(build_twin(type(model), model.config), install)
    except Exception as error:
        reason = f"{untested} a tiny copy of the model failed with {error!r}. {advice}"
        raise refusal(parts.top, reason) from error
    if wrong is not None:
        layers = parts.family.layer if parts.family else "layer"
        reason = f"{untested} sennit's {layers} differs from the plain one in {wrong}. {advice}"
        raise refusal(parts.top, reason)
    _proved.add((type(model), version, fuse))


def prove_generation(parts: Parts, install: Install, policy: Policy) -> Policy:
    """The policy, without each tier on which a tiny twin generates otherwise than plain."""
    config = parts.backbone.config
    if policy.why_plain is not None or not parts.top.can_generate():
        return policy
    if (kind := (type(parts.top), policy.fuse)) not in _tiers:
        _tiers[kind] = set()
        with contextlib.suppress(Exception), _undisturbed():  # What fails is not proved.
            from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as TEXT_MODELS

            top = type(parts.top) if parts.top.config is config else TEXT_MODELS[type(config)]
            twin = install(build_twin(top, config))
            for fuse in {False, policy.fuse}:
                _tiers[kind] |= _tiers_that_agree(twin, Policy(fuse, anywhere=True))
    if "captured" not in _tiers[kind]:
        return Policy(False, "a tiny copy of the model failed on this version of transformers")
    return Policy("fused" in _tiers[kind])


def _tiers_that_agree(twin: Any, policy: Policy) -> set[str]:
    ids = torch.randint(3, VOCABULARY, (2, 9))
    options: dict[str, Any] = {
        "attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    }
    options |= {"do_sample": False, "max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with trace() as calls:
        got = wrap(twin, find_parts(twin), policy)(ids, **options)
    want = type(twin).generate(twin, ids, **options)
    if _differ(torch.stack(got.logits), torch.stack(want.logits)):
        return set()
    return {call.route for call in calls if call.op == "generate"}


def find_leak(parts: Parts, install: Install) -> str | None:
    """For a patched model with code from elsewhere: does one sequence of a row reach the next?"""
    backbone = parts.backbone
    foreign = sorted({type(each).__name__ for each in backbone.modules() if _is_foreign(each)})
    if not foreign:
        return None
    try:
        with _undisturbed():
            if any(p.is_meta or type(p.data) is not Tensor for p in backbone.parameters()):
                backbone = install(build_twin(type(backbone), backbone.config))
            leaks = _leaks(backbone)
    except NotImplementedError:  # Packed rows are refused anyway, with the cause.
        return None
    except Exception as error:
        return f"sennit could not check {', '.join(foreign)} for a mixer of its own: {error!r}"
    return f"a mixer that sennit does not run lies in {' or '.join(foreign)}" if leaks else None


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Leaves the random state as it was, and says nothing of the slow plain code."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)
        warnings.simplefilter("ignore")
        logging.set_verbosity_error()
        try:
            with torch.autocast("cpu", enabled=False):
                yield
        finally:
            logging.set_verbosity(verbosity)


def _language_model(parts: Parts) -> Any:
    top, backbone = parts.top, parts.backbone
    return top if top.config is backbone.config and top.can_generate() else backbone


def _is_foreign(module: nn.Module) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return not packages <= _KNOWN_PACKAGES


def _differ(got: Tensor, want: Tensor, limit: float = _LIMIT) -> bool:
    return not (got.double() - want.double()).norm() <= limit * want.double().norm()


def _first_difference(model: Any, install: Install) -> str | None:
    ids = torch.randint(3, VOCABULARY, (2, sum(_LENGTHS)))
    real = torch.arange(ids.shape[1]) >= torch.tensor([[0], [3]])
    ends, keyword = [11, 12, 13, ids.shape[1]], _cache.keyword_of(model)

    def in_pieces() -> Iterator[Tensor]:
        cache = None
        for start, end in itertools.pairwise([0, *ends]):
            given = {"attention_mask": real[:, :end].long(), "use_cache": True, keyword: cache}
            output = model(ids[:, start:end], **given)
            cache = _cache.returned_cache(output)
            yield output[0][real[:, start:end]]

    plain = list(in_pieces())
    alone = [model(part, use_cache=False)[0] for part in ids[:1].split(_LENGTHS, 1)]
    labelled = {"labels": ids.repeat(1, 8), "use_cache": False} if model.can_generate() else {}
    loss = model(ids.repeat(1, 8), **labelled)[0] if labelled else None
    install(model)
    stages = "a prefill", "a decode step", "a decode step", "a prefill on a cache"
    for stage, got, want in zip(stages, in_pieces(), plain, strict=True):
        if _differ(got, want):
            return stage
    if loss is not None and _differ(model(ids.repeat(1, 8), **labelled)[0], loss):
        return "the loss"
    with contextlib.suppress(NotImplementedError):  # A refusal is no wrong result.
        packed = model(ids[:1], position_ids=_positions("cpu"), use_cache=False)[0]
        if _differ(packed, torch.cat(alone, 1)):
            return "a packed row"
    return None


def _positions(device: torch.device | str) -> Tensor:
    return torch.cat([torch.arange(length, device=device) for length in _LENGTHS])[None]


def _leaks(backbone: Any) -> bool:
    """Changes the first sequence of a row, and watches the last."""
    embedding = backbone.get_input_embeddings().weight
    ids = torch.randint(min(len(embedding), 1000), (2, 1, sum(_LENGTHS))).to(embedding.device)
    ids[1, :, -_LENGTHS[-1] :] = ids[0, :, -_LENGTHS[-1] :]
    modes = {module: module.training for module in backbone.modules()}
    try:
        given = {"position_ids": _positions(embedding.device), "use_cache": False}
        first, second = (backbone.eval()(row, **given)[0][:, -_LENGTHS[-1] :] for row in ids)
    finally:
        for module, training in modes.items():
            module.training = training
    # Experts round a token's products differently when other tokens join it.
    return _differ(first, second, max(4 * torch.finfo(embedding.dtype).eps, 1e-4))
