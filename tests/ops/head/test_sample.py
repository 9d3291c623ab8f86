"""`sample` against transformers' own processors, and a race in float64 with the same variates."""

import numpy as np
import pytest
import torch

import sennit
from support import draws
from support.calls import Call
from support.faults import refused
from support.records import Record

SEGMENT = 256


def mixed(x):
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def race(key, runners, masses):
    times = -np.log1p(-((mixed(key + runners.astype(np.uint64)) >> np.uint64(32)) + 0.5) / 2**32)
    return int((masses.numpy() / times).argmax())


def draw_token(scores, temperature, top_k, top_p, min_p, seed, position):
    key = mixed(mixed(np.array([seed]).astype(np.uint64)) + np.array([position]).astype(np.uint64))
    masses = ((scores - scores.max()) / temperature).exp()
    if 0 < top_k < len(scores):
        masses[scores < scores.topk(top_k).values[-1]] = 0
    allowed, ranks = top_p * masses.sum(), scores.argsort(stable=True).argsort()
    masses[masses < min_p] = 0
    while True:
        parts = masses.split(SEGMENT)
        s = race(key, 2**32 - 1 - np.arange(len(parts)), torch.stack([x.sum() for x in parts]))
        token = s * SEGMENT + race(key, s * SEGMENT + np.arange(len(parts[s])), parts[s])
        masses = masses * (ranks > ranks[token])
        if top_p == 1 or masses.sum() == 0 or masses.sum() < allowed:
            return token
        key = mixed(key)


def reference(logits, *, seen=None, banned=None, with_log_probs=False, **settings):
    tokens, log_probs = torch.zeros(len(logits), dtype=torch.int32), logits.new_zeros(len(logits))
    for row, x in enumerate(logits.cpu()):
        own = {name: each[row].item() for name, each in settings.items()}
        slot, scores = own.get("slots", row), x.clone()
        if slot < 0:
            continue
        if seen is not None:
            # In fp32, as in transformers: its rounding decides which scores are tied.
            penalty, marks = torch.tensor(own.get("repetition_penalty", 1.0)), seen[slot].cpu()
            low = x.float().where(marks == 0, torch.where(x < 0, x * penalty, x / penalty).float())
            scores = (low - (marks == 2) * torch.tensor(own.get("presence_penalty", 0.0))).double()
        if banned is not None and own["positions"] < own["banned_until"]:
            scores[torch.isin(torch.arange(len(x)), banned.cpu())] = -torch.inf
        usual = {"top_k": 0, "top_p": 1, "min_p": 0, "seeds": 0, "positions": 0}
        options, temperature = [own.get(*each) for each in usual.items()], own.get("temperature")
        token = draw_token(scores, temperature, *options) if temperature else int(scores.argmax())
        tokens[row], log_probs[row] = token, x.log_softmax(0)[token]
        if seen is not None:
            seen[slot, token] = 2
    return tokens.to(logits.device), log_probs if with_log_probs else None


def make(rows, vocabulary, dtype, seed, wanted=lambda: True):
    generator = torch.Generator().manual_seed(seed)

    def pick(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,), generator=generator)]

    arguments = {
        "logits": 3 * draws.normal("cpu", dtype, seed)(rows, vocabulary),
        "positions": pick(0, 5, 2**31 - 1).int(),
        "with_log_probs": wanted(),
    }

    def perhaps(**more):
        arguments.update(more if wanted() else {})
        return more.keys() <= arguments.keys()

    if perhaps(temperature=pick(0.0, 0.5, 1.0, 4.0), seeds=pick(-1, seed, 2**62)):
        perhaps(top_k=pick(0, 1, 3, 50, 10**6))
        perhaps(top_p=pick(0.0, 0.31, 0.93, 1.0))
        perhaps(min_p=pick(0.0, 0.0, 0.07, 1.0))
    if perhaps(seen=torch.randint(3, (rows + 2, vocabulary), generator=generator).byte()):
        perhaps(slots=torch.randperm(rows + 2, generator=generator)[:rows] - 1)
        perhaps(repetition_penalty=pick(1.0, 0.5, 1.3))
        perhaps(presence_penalty=pick(0.0, -0.25, 1.5))
    perhaps(banned=torch.tensor([-1, 2, 3 + seed % 5, vocabulary]), banned_until=pick(0, 6))
    limits = {"tokens": 0, "seen": 0, "log_probs": 1e-5}
    written = ("seen",) * ("seen" in arguments)
    results = dict.fromkeys(["tokens", "log_probs"])
    return Call(sennit.sample, reference, arguments, results, limits, dtype, written=written)


def draw(random):
    sizes = random.randint(1, 6), random.choice([1, 7, 256, 1003, 4096])
    dtype, seed = random.choice(draws.FLOATS), random.randrange(1000)
    return make(*sizes, dtype, seed, lambda: draws.flag(random, 0.7))


def form(size):
    """Without the repetition penalty, since a law sets each float to 0."""
    call = make(6, 8 * size.tokens, size.dtype, size.seed)
    del call.arguments["repetition_penalty"]
    return call


RECORDS = {"sample": Record(draw, {"all": form})}


def each_row(rows, device, **settings):
    return {name: torch.full((rows,), x, device=device) for name, x in settings.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"temperature": 1.0, "top_k": 9},
        {"temperature": 2.0, "top_p": 0.4},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 3.0, "top_k": 40, "top_p": 0.7, "min_p": 0.5, "repetition_penalty": 1.4},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_draws_have_the_distribution_of_transformers(settings, device):
    transformers = pytest.importorskip("transformers")
    rows, prompt = 4000, torch.arange(0, 600, 3)[None]
    logits = (8 * draws.normal("cpu", torch.float32)(1, 600)).round() / 4  # with many ties
    scores = logits
    for name, processor in [
        ("repetition_penalty", transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        scores = processor(settings[name])(prompt, scores) if name in settings else scores
        if name == "temperature":
            unfiltered = scores
    seen = torch.zeros(1, 600, dtype=torch.uint8).scatter_(1, prompt, 1).repeat(rows, 1)
    count = torch.arange(rows, device=device)
    tokens, _ = sennit.sample(
        logits.to(device).expand(rows, -1),
        seeds=count // 50,
        positions=count % 50,
        seen=seen.to(device),
        **each_row(rows, device, **settings),
    )
    # transformers does not say which of equal scores top-p keeps, so each run of equals is sorted.
    counts, kept = tokens.cpu().bincount(minlength=600), scores[0] > -torch.inf
    got = counts[np.lexsort([counts, unfiltered[0]])]
    want = rows * scores.softmax(1)[0][np.lexsort([kept, unfiltered[0]])]
    assert not got[want == 0].any()
    often = want > 5
    got = torch.cat([got[often], got[~often].sum()[None]])
    want = torch.cat([want[often], want[~often].sum()[None].clamp(min=1)])
    assert ((got - want) ** 2 / want).sum() < len(want) + 5 * (2 * len(want)) ** 0.5


def test_a_row_draws_the_same_in_any_batch(device):
    arguments = make(40, 5000, torch.bfloat16, 0).to(device).arguments
    shared = {name: arguments.pop(name) for name in ("seen", "banned", "with_log_probs")}
    together = sennit.sample(**arguments, **shared | {"seen": shared["seen"].clone()})
    for row in range(40):
        alone = sennit.sample(**{name: x[row, None] for name, x in arguments.items()}, **shared)
        assert [x.item() for x in alone] == [x[row].item() for x in together]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", draws.FLOATS)
def test_a_real_vocabulary_gives_the_cpus_tokens(dtype):
    call = make(48, 248320, dtype, 1)
    call.assert_close(call.to("cuda").run(), call.run())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_no_number_is_an_error(value, device):
    logits = torch.zeros(3, 700, device=device)
    logits[1, 650] = value
    with refused(r"logits\[1\] holds NaN"):
        sennit.sample(logits)


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", -1.0), ("top_p", 1.5), ("min_p", torch.nan)]
)
def test_a_setting_out_of_range_is_an_error(name, value, device):
    settings = each_row(2, device, **{"temperature": 1.0, "seeds": 0, "positions": 0, name: value})
    with refused(rf"{name}\[\d\] is"):
        sennit.sample(torch.zeros(2, 9, device=device), **settings)


@pytest.mark.parametrize("name", ["temperature", "top_p", "repetition_penalty"])
def test_a_setting_that_could_not_act_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} is given, so .* is needed"):
        sennit.sample(torch.zeros(1, 9), **{name: torch.ones(1)})


@pytest.mark.sanitizer
@pytest.mark.gpu
def test_the_kernels_stay_in_bounds():
    make(5, 1003, torch.bfloat16, 0).check("cuda")
