from collections.abc import Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeAlias, TypedDict, final, type_check_only

import numpy.typing as npt
from typing_extensions import CapsuleType, NotRequired

from ._core.types import (
    Arguments,
    Array,
    Buffers,
    Inputs,
    Outline,
    Result,
    Results,
    SsdOptions,
)

VERSION: str

# A tensor to fill, `...` for a new one, or None if the result is not wanted.
_Request: TypeAlias = Array | EllipsisType | None

@final
class Tensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __array__(
        self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]: ...

@type_check_only
class Gpu(TypedDict):
    device: str
    obstacles: dict[str, str]
    name: NotRequired[str]
    compute_capability: NotRequired[tuple[int, int]]
    multiprocessors: NotRequired[int]
    total_memory: NotRequired[int]

@final
class Operation:
    @property
    def first(self) -> int: ...
    def signature(self) -> tuple[Any, ...]: ...
    def plain(self, arguments: Arguments, buffers: Buffers | None, /) -> Results | None: ...
    def forward(
        self, arguments: Arguments, buffers: Buffers | None = None, name: str | None = None
    ) -> Results: ...
    def backward(
        self,
        arguments: Arguments,
        incoming: Results,
        wanted: Arguments,
        route: str | None = None,
        name: str | None = None,
        widen: bool = False,
    ) -> Results: ...
    def tape_bytes(self, gpu: int | None, arguments: Arguments) -> int: ...

def operations() -> list[Operation]: ...
def check_flash_attention(dim: int, num_heads: int) -> None: ...
def empty_mask(out: Array) -> Result: ...
def ssd_forward(
    inputs: Inputs,
    options: SsdOptions,
    cu_seqlens: Array | None,
    with_final_states: bool,
    tape: _Request,
) -> tuple[Result, Result, Result, Result, str]: ...
def ssd_tape_bytes(
    gpu: int | None, inputs: Sequence[Outline | None], options: SsdOptions
) -> int: ...
def ssd_backward(
    inputs: Inputs,
    options: SsdOptions,
    recorded: tuple[Array, str | None],
    incoming: tuple[Array | None, Array | None],
    wanted: Sequence[bool],
) -> tuple[Result, ...]: ...
def ssd_varlen(
    inputs: Inputs,
    options: SsdOptions,
    chunks: tuple[Array, Array, Array | None],
    out: Array,
    every_state: bool,
    state_dtype: object,
) -> tuple[Result, Result]: ...
def ssd_update(state: Array, inputs: Inputs, dt_softplus: bool) -> Result: ...
def ssd_cumsum(
    dt: Array, a: Array, cu_chunk_seqlens: Array, dt_bias: Array | None, options: SsdOptions
) -> tuple[Result, Result]: ...
def ssd_chunk_state(
    tokens: Sequence[Array], cu_chunk_seqlens: Array, states: _Request, in_fp32: bool
) -> Result: ...
def ssd_varlen_state(
    tokens: Sequence[Array],
    cu_seqlens: Array,
    chunk_states: Array,
    initial_states: Array | None,
    indexed: tuple[Array, Array] | None,
) -> Result: ...
def current_stream(name: str, first: Array) -> int: ...
def describe(name: str, tensor: Array) -> str: ...
def wants_gradient(arguments: tuple[object, ...]) -> bool: ...
def driver_version() -> tuple[int, int]: ...
def synchronize() -> None: ...
def gpus() -> list[Gpu]: ...

@final
class Model:
    def __new__(cls, folder: Path, gpu: int | None, dtype: str | None) -> Model: ...
    @property
    def dtype(self) -> str: ...
    @property
    def weight_bytes(self) -> int: ...
    def config(self) -> dict[str, Any]: ...
    def sequence(self, capacity: int, piece_tokens: int | None) -> ModelSequence: ...
    def cache_specs(self, index: int, capacity: int) -> list[tuple[str, str, list[int]]]: ...
    def run_layer(
        self, index: int, x: Array, cache: Sequence[Array], past: int
    ) -> dict[str, Result]: ...

@final
class ModelSequence:
    def __len__(self) -> int: ...
    def reset(self) -> None: ...
    def append_greedy(self) -> int: ...
    def settle(self) -> None: ...
    def feed(self, ids: Sequence[int], logits: Array | None) -> None: ...
