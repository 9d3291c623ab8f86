"""Batches: a text gets the same tokens whoever joins and leaves around it."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
import transformers

from models.cases import SMALL_HEADS, checkpoint, greedy_of, logits_of, tokens, write
from models.folders import edit, rewrite_tensors
from models.test_generation import ctrl_c
from sennit.models import Model, Sampling

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

WARM = Sampling(temperature=1.5, top_k=40, top_p=0.9, repetition_penalty=1.2, seed=7)


@pytest.fixture
def model(device):
    return Model(checkpoint("untied")[0], device)


def ids_of(steps):
    return [token.id for token in steps]


@pytest.mark.untuned
@pytest.mark.parametrize("name", ["real heads", "only linear", "only full"])
def test_sequences_join_fork_and_leave(route, name):
    """Prompts and texts cross pages, pieces cut prompts, and rows move as the batch shrinks."""
    folder, reference = checkpoint(name)
    batch, random = Model(folder, route.device).batch(5, 200, piece_tokens=100), Random(0)
    log_probs = {}

    def leave(handle):
        text, got = batch.tokens(handle), torch.tensor(log_probs.pop(handle))
        batch.remove(handle)
        want = logits_of(reference, text).log_softmax(-1)[range(len(text) - 1), text[1:]]
        torch.testing.assert_close(got, want[len(want) - len(got) :], rtol=0, atol=2e-3)

    for turn, (joining, staying) in enumerate([(5, 1), (2, 2), (3, 3), (1, 1), (4, 2), (0, 0)]):
        for _ in range(joining):
            sampling = replace(WARM, seed=random.randrange(99))
            if log_probs and random.random() < 0.5:
                log_probs[batch.fork(random.choice([*log_probs]), sampling)] = []
            else:
                length = random.choice([1, 7, 126, 128, 131])
                log_probs[batch.add(tokens(length, seed=turn), sampling)] = []
        for _ in range(3):
            step = batch.step()
            assert [token.handle for token in step] == [*log_probs]
            for token in step:
                log_probs[token.handle].append(token.log_prob)
        while len(batch) > staying:
            leave(random.choice([*log_probs][:-1] or [*log_probs]))
    assert batch.step() == []


def test_bf16_steps_of_many_rows_give_the_likeliest_tokens(route):
    folder, reference = checkpoint("real heads")
    prompts = [tokens(3 + 7 * i, seed=i) for i in range(20)]
    made = Model(folder, route.device, torch.bfloat16).generate_batch(prompts, 6, stop=[])
    for prompt, (added, _) in zip(prompts[::3], made[::3], strict=True):
        logits = logits_of(reference, prompt + added)[len(prompt) - 1 : -1]
        assert (logits.max(-1).values - logits[range(6), added]).max() < 0.15 * logits.std()


def test_a_draw_depends_on_its_seed_and_not_on_the_batch(model):
    prompts = [tokens(9), tokens(9), tokens(9), tokens(140, seed=1), [5]]
    stop = range(0, 301, 9)
    made = model.generate_batch(prompts, 12, sampling=WARM, stop=stop)
    for index, (prompt, completion) in enumerate(zip(prompts, made, strict=True)):
        sampling = replace(WARM, seed=WARM.seed + index)
        assert completion.tokens == model.generate(prompt, 12, sampling=sampling, stop=stop)
    assert made[0].tokens != made[1].tokens
    assert len({len(completion.tokens) for completion in made}) > 1
    unseeded = [model.generate([1], 12, sampling=replace(WARM, seed=None), stop=[]) for _ in "ab"]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize("given", [{}, {"top_k": 40}, {"top_p": 0.9}, {"min_p": 0.01}])
def test_a_filter_or_a_seed_samples_unless_the_temperature_is_0(model, given):
    def text(**more):
        return model.generate([1], 24, stop=[], sampling=Sampling(**given, **more))

    greedy = model.generate([1], 24, stop=[])
    assert text(seed=1) == text(seed=1, temperature=1) != greedy == text(seed=1, temperature=0)
    assert (text() != greedy) == bool(given)


def test_a_fork_samples_as_its_parent_with_draws_of_its_own(model):
    def family(sampling):
        batch = model.batch(4, 20)
        parent = batch.add([1], sampling)
        handles = [parent, child := batch.fork(parent), batch.fork(parent), batch.fork(child)]
        for _ in range(12):
            batch.step()
        return [tuple(batch.tokens(handle)[1:]) for handle in handles]

    texts, greedy = family(WARM), tuple(model.generate([1], 12, stop=[]))
    assert texts == family(WARM)
    assert list(texts[0]) == model.generate([1], 12, stop=[], sampling=WARM)
    assert len({greedy, *texts, *family(replace(WARM, seed=WARM.seed + 1))}) == 9
    assert set(family(Sampling())) == {greedy}
    assert len(set(family(Sampling(presence_penalty=1e4))[3])) == 12


def test_a_fork_keeps_its_parents_least_length(folder, device):
    text = Model(folder, device).generate([1], 2)
    edit(folder / "generation_config.json", {"eos_token_id": text[1]})
    for least in 1, 2:
        batch = Model(folder, device).batch(2, 9)
        parent = batch.add([1], Sampling(min_new_tokens=least))
        batch.step()
        batch.fork(parent)
        assert [token == text[1] for token in ids_of(batch.step())] == [least == 1] * 2


def test_the_configs_end_tokens_may_lie_outside_the_vocabulary(folder):
    edit(folder / "generation_config.json", {"eos_token_id": 999})
    model = Model(folder, "cpu")
    assert len(model.generate([1], 3, stop=model.config.eos_token_ids)) == 3


def test_a_vocabulary_too_large_to_sample_from_is_decoded_greedily(tmp_path, device):
    sizes = SMALL_HEADS | {"vocab_size": 2**20 + 8, "hidden_size": 8}
    reference, model = write(tmp_path, sizes), Model(tmp_path, device)
    want, sequence = greedy_of(reference, [2**20], 3), model.sequence(4)
    sequence.feed([2**20])
    assert model.generate([2**20], 3) == want == list(sequence.stream(3))
    with pytest.raises(ValueError, match=r"sampling takes at most 2\^20"):
        model.generate([1], 1, sampling=WARM)


def test_more_prompts_than_rows_take_turns(model):
    prompts = [[index // 2 + 1] for index in range(300)]
    made = model.generate_batch(prompts, 3, stop=range(100))
    for index in 0, 255, 256, 299:
        assert made[index].tokens == model.generate(prompts[index], 3, stop=range(100))


def test_the_repetition_penalty_gives_the_text_of_transformers(model):
    prompt, reference = tokens(60), checkpoint("untied")[1]
    want, penalty = list(prompt), transformers.RepetitionPenaltyLogitsProcessor(3.0)
    for _ in range(8):
        want += [penalty(torch.tensor([want]), logits_of(reference, want)[-1:]).argmax().item()]
    got = model.generate(prompt, 8, sampling=Sampling(repetition_penalty=3.0), stop=[])
    assert got == want[60:] != model.generate(prompt, 8, stop=[])


def test_the_presence_penalty_counts_generated_tokens_across_a_fork(model):
    batch, sampling = model.batch(2, 400), Sampling(presence_penalty=1e4)
    parent = batch.add(range(301), sampling)
    added = [batch.step()[0].id for _ in range(20)]
    batch.fork(parent, sampling)
    batch.remove(parent)
    added += [batch.step()[0].id for _ in range(40)]
    assert len(set(added)) == 60


def test_a_text_does_not_end_before_its_least_length(folder, device):
    text = Model(folder, device).generate([1], 6)
    edit(folder / "generation_config.json", {"eos_token_id": text[1]})
    model = Model(folder, device)
    assert model.generate([1], 6, sampling=Sampling(min_new_tokens=1)) == text[:2]
    assert model.generate([1], 6, sampling=Sampling(min_new_tokens=2))[1] != text[1]


def test_the_generation_config_supplies_the_sampling(folder):
    edit(folder / "generation_config.json", {"top_p": 0.5, "min_p": None})
    assert Model(folder, "cpu").sampling() == Sampling(temperature=1, top_k=50, top_p=0.5)
    edit(folder / "generation_config.json", {"top_p": 2})
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p is 2"):
        Model(folder, "cpu").sampling()


def test_a_refusal_changes_nothing(model):
    batch = model.batch(3, 130, total_tokens=256)
    first, second = batch.add(tokens(127)), batch.add(tokens(5))
    added = ids_of(batch.step()[:1])
    for error, message, call in [
        (ValueError, "cache is full: 0 of its 2 pages", batch.step),
        (ValueError, "cache is full", lambda: batch.add([1])),
        (ValueError, "cache is full", lambda: batch.fork(second)),
        (ValueError, "exceed the capacity of 130", lambda: batch.add([1] * 131)),
        (ValueError, r"ids\[0\] is 301", lambda: batch.add([301])),
        (ValueError, "top_p is 1.5", lambda: batch.add([1], Sampling(top_p=1.5))),
        (ValueError, "no sequence with handle", lambda: batch.remove(model.batch(1, 1).add([1]))),
        (ValueError, "max_sequences is 0", lambda: model.batch(0, 1)),
        (ValueError, r"prompts\[1\] is empty", lambda: model.generate_batch([[1], []], 1)),
        (TypeError, r"prompts\[0\] has type int", lambda: model.generate_batch([1, 2], 1)),
        (ValueError, r"stop\[1\] is 301", lambda: model.generate([1], 1, stop=[1, 301])),
        (ValueError, r"stop\[0\] is 301", lambda: model.generate_batch([[1]], 1, stop=301)),
        (ValueError, r"stop\[0\] is 301", lambda: model.sequence(1).stream(1, stop=301)),
        (ValueError, "max_new_tokens is 16777216", lambda: model.generate([1], 2**24)),
        (ValueError, "max_new_tokens is 16777216", lambda: model.generate_batch([[1]], 2**24)),
        (ValueError, "gpu: expected cpu, cuda or cuda:N$", lambda: Model("absent", "gpu")),
        (TypeError, "temperature has type str", lambda: Sampling(temperature="1")),
        (TypeError, "presence_penalty has type None", lambda: Sampling(presence_penalty=None)),
        (TypeError, "sampling has type float", lambda: batch.add([1], 0.7)),
    ]:
        with pytest.raises(error, match=message):
            call()
    third = batch.fork(first)  # which shares the one full page
    with pytest.raises(ValueError, match="batch is full"):
        batch.fork(first)
    batch.remove(second)
    batch.remove(third)
    added += ids_of(batch.step() + batch.step())
    with pytest.raises(ValueError, match=f"sequence {first} has reached the capacity of 130"):
        batch.step()
    assert batch.tokens(first)[127:] == added == model.generate(tokens(127), 3, stop=[])


@pytest.mark.gpu
def test_a_batch_that_does_not_fit_is_an_error():
    model = Model(checkpoint("real heads")[0], "cuda")
    with pytest.raises(MemoryError):
        model.batch(64, 2**24)
    assert len(model.generate([1], 3, stop=[])) == 3


def test_a_sequence_without_a_token_stops_only_itself(folder, device):
    def spoilt(tensors):
        tensors["model.embed_tokens.weight"][9] = torch.nan
        return tensors

    want = Model(folder, device).generate([1, 2], 3, stop=[])
    rewrite_tensors(folder, spoilt)
    batch = Model(folder, device).batch(2, 9)
    bad, _ = batch.add([3, 9]), batch.add([1, 2])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"sequence {bad} after 2 tokens are NaN"):
            batch.step()
    batch.remove(bad)
    assert ids_of(batch.step() + batch.step() + batch.step()) == want


def test_ctrl_c_stops_many_prompts(model):
    with ctrl_c() as press:
        press()
        model.generate_batch([[1], [2]], 10**6, stop=[])


def test_four_threads_generate_while_another_waits_for_the_device(model):
    jobs = [[tokens(5 + row, seed=job) for row in range(1 + job % 3)] for job in range(12)]

    def run(prompts):
        return [each.tokens for each in model.generate_batch(prompts, 10, sampling=WARM)]

    def disturb():
        """Its waits fail while a graph is captured, and they spoil the capture."""
        driver = ctypes.CDLL("libcuda.so.1")
        torch.zeros(1, device="cuda")  # which gives the thread the context
        while not done.wait(1e-4):
            driver.cuCtxSynchronize()

    want, done = [*map(run, jobs)], threading.Event()
    with ThreadPoolExecutor(5) as pool:
        if model.device.type == "cuda":
            pool.submit(disturb)
        try:
            assert [*pool.map(run, jobs)] == want
        finally:
            done.set()


def test_memory_does_not_grow_over_200_calls(model):
    def held():
        host = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        if model.device.type == "cpu":
            return host, 0
        torch.cuda.synchronize()
        driver, pool, used = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        assert driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0) == 0
        assert driver.cuMemPoolGetAttribute(pool, 7, ctypes.byref(used)) == 0
        return host, used.value

    def run(calls):
        for _ in range(calls):
            model.generate_batch([tokens(random.randint(1, 9))] * random.randint(1, 9), 2)

    random = Random(0)
    run(30)
    host, device = held()
    run(200)
    assert held()[0] < host + 2**24
    assert held()[1] == device
