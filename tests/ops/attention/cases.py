"""Seeded attention calls, and running them in sennit and in float64."""

import math
from dataclasses import dataclass, fields

import torch

import sennit
from ops.attention import reference
from support.checks import assert_within, moved, offsets, poisoning, with_gradients

TUNED_SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]
HALVES = [torch.bfloat16, torch.float16]
LIMITS = {torch.bfloat16: 6e-3, torch.float16: 2e-3, torch.float32: 2e-5}
TRAINED = ("q", "k", "v", "learnable_sink")
CACHES = ("k_cache", "v_cache")

# Arguments that change no result but for rounding.
HINTS = ("deterministic", "max_seqlen_q", "max_seqlen_k", "num_splits")


@dataclass(frozen=True)
class Common:
    heads: int = 4
    key_heads: int = 2
    sizes: tuple[int, int] = (64, 64)
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    scale: float | None = None
    spread: float = 1.0  # of q
    sink: torch.dtype | None = None
    slopes: int = 0  # the dimensions of alibi_slopes
    seed: int = 0

    def options(self):
        return {
            "softmax_scale": self.scale,
            "causal": self.causal,
            "window_size": self.window,
            "softcap": self.softcap,
        }

    def terms(self, device, sequences):
        generator, terms = torch.Generator().manual_seed(self.seed), {}
        if self.sink:
            terms["learnable_sink"] = (2 + 2 * torch.randn(self.heads, generator=generator)).to(
                self.sink
            )
        if self.slopes:
            shape = (sequences, self.heads)[-self.slopes :]
            terms["alibi_slopes"] = 0.05 * torch.rand(shape, generator=generator)
        return moved(terms, device)

    def draw(self, device, salt, queries, keys):
        """q, k, v and the output's gradient, for these leading sizes."""
        shapes = [(*queries, self.heads), (*keys, self.key_heads)]
        drawn = []
        for i, (side, size) in enumerate([(0, 0), (1, 0), (1, 1), (0, 1)]):
            shape = (*shapes[side], self.sizes[size])
            # Small tensors are the same on every device, and large ones are made quickly.
            place = device if math.prod(shape) > 2**20 else "cpu"
            generator = torch.Generator(place).manual_seed(100 * self.seed + 10 * salt + i)
            x = torch.randn(shape, generator=generator, device=place)
            if self.sink and i >= 2:
                x += 0.3  # or the sink's gradient would be a sum that cancels
            drawn.append((x * self.spread if i == 0 else x).to(device, self.dtype))
        return drawn


@dataclass(frozen=True)
class Case(Common):
    batch: int = 1
    queries: int = 150
    keys: int | None = None  # as many as queries
    lengths: tuple | None = None  # packs the batch: each is a length, or (queries, keys)
    spare: int = 0  # rows of NaN past the last offsets
    deterministic: bool = False

    def make(self, device="cpu"):
        """The arguments by name, and the output's gradient."""
        arguments = self.options() | {"deterministic": self.deterministic}
        arguments |= self.terms(device, len(self.lengths) if self.lengths else self.batch)
        if self.lengths is None:
            keys = self.queries if self.keys is None else self.keys
            q, k, v, do = self.draw(device, 0, (self.batch, self.queries), (self.batch, keys))
            return arguments | {"q": q, "k": k, "v": v}, do

        pairs = [n if isinstance(n, tuple) else (n, n) for n in self.lengths]
        queries, keys = zip(*pairs, strict=True)
        rows = [(sum(side) + self.spare,) for side in (queries, keys)]
        q, k, v, do = self.draw(device, 0, *rows)
        for x in (q, k, v, do):
            x[len(x) - self.spare :] = torch.nan
        for side, lengths in (("q", queries), ("k", keys)):
            arguments[f"cu_seqlens_{side}"] = offsets(lengths).to(device)
            arguments[f"max_seqlen_{side}"] = max(lengths)
        return arguments | {"q": q, "k": k, "v": v}, do


@dataclass(frozen=True)
class CacheCase(Common):
    queries: int = 1
    new: int = 1
    filled: tuple[int, ...] = (150, 0, 63)
    spare: int = 9  # slots beyond what the longest sequence needs
    indexed: bool = False
    page: int | None = None
    leftpad: tuple[int, ...] | None = None
    splits: int = 0
    rotary: int = 0  # the features that are turned
    interleaved: bool = False

    def make(self, device="cpu"):
        """The arguments by name. Unused slots hold NaN, and unused pages are -1 in the table."""
        batch, room = len(self.filled), max(self.filled) + self.new + self.spare
        page = self.page or room
        pages = -(-room // page)
        order = torch.arange(batch)
        if self.indexed or self.page:
            order = torch.randperm(batch * pages + 2, generator=torch.Generator().manual_seed(1))
        table = order[: batch * pages].view(batch, pages).int()

        filled = torch.tensor(self.filled, dtype=torch.int32)
        leftpad = torch.tensor(self.leftpad or [0] * batch, dtype=torch.int32)
        slots = torch.arange(pages * page)
        is_used = (slots >= leftpad[:, None]) & (slots < filled[:, None])
        used = torch.zeros(len(order), page, dtype=torch.bool)
        used[table.flatten().long()] = is_used.view(-1, page)

        q, k, v, _ = self.draw(device, 0, (batch, self.queries), (batch, self.new))
        caches = self.draw(device, 1, (0,), used.shape)[1:3]
        arguments = self.options() | {"q": q, "cache_seqlens": filled, "num_splits": self.splits}
        for name, cache in zip(CACHES, caches, strict=True):
            arguments[name] = cache.masked_fill_(~used.to(device)[..., None, None], torch.nan)
        if self.new:
            arguments |= {"k": k, "v": v}
        if self.page:
            arguments["block_table"] = table.where(slots[::page] < filled[:, None] + self.new, -1)
        if self.indexed:
            arguments["cache_batch_idx"] = table[:, 0]
        if self.leftpad:
            arguments["cache_leftpad"] = leftpad
        if self.rotary:
            generator = torch.Generator().manual_seed(self.seed)
            angles = 7 * torch.rand(
                pages * page + self.queries, self.rotary // 2, generator=generator
            )
            arguments |= {
                "rotary_cos": angles.cos().to(self.dtype),
                "rotary_sin": angles.sin().to(self.dtype),
            }
            arguments["rotary_interleaved"] = self.interleaved
        return moved(arguments, device) | self.terms(device, batch)


@dataclass(frozen=True)
class PagedCase(Common):
    """A packed call whose keys lie in pages."""

    lengths: tuple = ((40, 150), (0, 9), (1, 63), (5, 0))  # of queries and of keys
    page: int = 16
    spare: int = 0

    def make(self, device="cpu"):
        common = {field.name: getattr(self, field.name) for field in fields(Common)}
        arguments, _ = Case(**common, lengths=self.lengths, spare=self.spare).make(device)
        filled = tuple(keys for _, keys in self.lengths)
        cache = CacheCase(**common, filled=filled, new=0, page=self.page).make(device)
        pages = {"k": cache["k_cache"], "v": cache["v_cache"], "block_table": cache["block_table"]}
        return arguments | pages


def function_for(arguments):
    if "k_cache" in arguments:
        return sennit.flash_attn_with_kvcache
    return sennit.flash_attn_varlen_func if "cu_seqlens_q" in arguments else sennit.flash_attn_func


def collect(function, arguments, do, wrt):
    """Results that can be compared: the infinities of lse go to "blind", and NaN in caches to 0."""
    results = with_gradients(function, arguments, {"out": do, "lse": None}, wrt)
    blind = results["lse"] == torch.inf
    results |= {"lse": results["lse"].masked_fill(blind, 0), "blind": blind.float()}
    return results | {name: arguments[name].nan_to_num() for name in CACHES if name in arguments}


def differentiate(arguments, do=None, wrt=TRAINED, wrap=lambda function: function):
    flag = "return_softmax_lse" if "k_cache" in arguments else "return_attn_probs"
    function = wrap(function_for(arguments))
    return collect(lambda **given: function(**given, **{flag: True})[:2], arguments, do, wrt)


def run(arguments, do=None, wrt=TRAINED):
    return differentiate(arguments, do, wrt, poisoning)


def exact(arguments, do=None):
    """What `run` should give. It leaves the caches as they are, so call it first."""
    given = {name: x for name, x in arguments.items() if name not in HINTS}
    if "k_cache" in given:
        given |= {name: given[name].clone() for name in CACHES}
        return collect(reference.cached, given, None, "")
    given |= {name: given[name].double() for name in TRAINED if name in given}
    return collect(
        reference.packed if "cu_seqlens_q" in given else reference.dense, given, do, TRAINED
    )


def limits_of(dtype, turned=False):
    """The documented accuracy. Turned keys may round the other way."""
    limits = dict.fromkeys(
        ("out", "dq", "dk", "dv", "dkv", "dqkv", "dlearnable_sink"), LIMITS[dtype]
    )
    return limits | {
        "lse": min(1e-3, LIMITS[dtype]),
        "k_cache": turned * LIMITS[dtype] / 10,
        "v_cache": 0,
    }


def assert_close(got, want, dtype=None, turned=False):
    __tracebackhide__ = True
    assert_within(got, want, limits_of(dtype or got["out"].dtype, turned) | {"blind": 0})


def check(case, route):
    __tracebackhide__ = True
    call = case.make(route.device)
    call = call if isinstance(call, tuple) else (call,)
    want = exact(*call)
    assert_close(run(*call), want, case.dtype, "rotary_cos" in call[0])
