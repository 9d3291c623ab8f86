"""Routes are never a secret: the trace, the warning and `SENNIT_ROUTE`."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import sennit
from ops.delta_rule.cases import Case, run
from sennit._core import trace as _trace

TUNED = Case(tokens=3, heads=1)
UNTUNED = Case(tokens=3, heads=1, K=16, V=16)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.delenv("SENNIT_ROUTE", raising=False)
    monkeypatch.setattr(_trace, "_reasons_warned_of", set())


def ops(calls):
    return [call.op for call in calls]


def test_traces_nest_and_each_sees_only_its_own_time():
    arguments = UNTUNED.make()[0]
    sennit.chunk_kda(**arguments)
    with sennit.trace() as outer:
        with sennit.trace() as inner:
            sennit.chunk_kda(**arguments)
        sennit.fused_recurrent_kda(**arguments)
    sennit.chunk_kda(**arguments)
    assert ops(inner) == ["chunk_kda"]
    assert ops(outer) == ["chunk_kda", "fused_recurrent_kda"]


def test_other_threads_are_recorded():
    arguments = UNTUNED.make()[0]
    with sennit.trace() as calls, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: sennit.chunk_kda(**arguments), range(8)))
    assert ops(calls) == ["chunk_kda"] * 8


def test_a_refused_call_leaves_no_record_and_closes_the_trace():
    arguments = UNTUNED.make()[0]
    with pytest.raises(ValueError, match="lower_bound"), sennit.trace() as calls:
        sennit.chunk_kda(**arguments | {"lower_bound": 1.0})
    sennit.chunk_kda(**arguments)
    assert calls == []


@pytest.mark.parametrize("function", [sennit.chunk_kda, sennit.fused_recurrent_kda])
def test_a_bad_forced_route_is_named_and_read_afresh(function, monkeypatch):
    arguments = UNTUNED.make()[0]
    monkeypatch.setenv("SENNIT_ROUTE", "fastest")
    with pytest.raises(ValueError, match=r"SENNIT_ROUTE.*fastest.*portable"):
        function(**arguments)
    monkeypatch.setenv("SENNIT_ROUTE", "")
    function(**arguments)


@pytest.mark.filterwarnings("error")
def test_the_cpu_route_does_not_warn():
    run(*UNTUNED.make())


@pytest.mark.gpu
def test_leaving_the_tuned_route_warns_once_and_says_why():
    with warnings.catch_warnings(record=True) as caught, sennit.trace() as calls:
        warnings.simplefilter("always")
        for _ in range(2):
            arguments = UNTUNED.make("cuda")[0]
            arguments["q"].requires_grad_()
            sennit.chunk_kda(**arguments)[0].sum().backward()
    (warning,) = (w for w in caught if "sennit" in str(w.message))
    assert {call.route for call in calls} == {"portable"}
    assert calls[0].reason in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:sennit")
def test_a_forced_route_does_not_warn(monkeypatch):
    monkeypatch.setenv("SENNIT_ROUTE", "portable")
    with sennit.trace() as calls:
        sennit.chunk_kda(**TUNED.make("cuda")[0])
    assert calls[0].route == "portable"
    assert "SENNIT_ROUTE" in calls[0].reason


def test_a_warning_comes_once_for_each_reason():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reason in ("the heads are small", "the heads are small", "the dtype is float32"):
            _trace.warn_of_fallback("chunk_kda", "portable", reason)
    assert [str(w.message).split(": ")[1] for w in caught] == [
        "the heads are small",
        "the dtype is float32",
    ]
    assert {w.filename for w in caught} == {__file__}
