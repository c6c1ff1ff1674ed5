"""The description of a model's parameters, and the rules that divide them among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from . import _core
from ._arrays import DType, Tensor, enum_value

UNKNOWN_HOOKS = -1


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Sequence[int]
    dtype: DType = "f32"
    hooks: int = 1
    """How often `mark_ready` is called in a pass, or UNKNOWN_HOOKS."""
    gradient: Tensor | None = None
    """Required with the storage "inplace", and rejected with any other."""
    sparse_rows: int = 0
    """If not 0, the gradient is sparse, and this is the most rows that a rank gives between two reductions."""


def declare(parameter: Parameter, gradient_capsule: object = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=parameter.name,
        shape=parameter.shape,
        dtype=enum_value(parameter.dtype, DType),
        hooks=parameter.hooks,
        gradient=gradient_capsule,
        sparse_rows=parameter.sparse_rows,
    )


def element_shard(count: int, world_size: int, rank: int) -> slice:
    """The part of a flattened parameter of `count` elements that `rank` has under the shard rule "elements"."""
    begin, own_count = _core.element_shard(count, world_size, rank)
    return slice(begin, begin + own_count)


def parameter_owners(parameters: Sequence[Parameter], world_size: int) -> list[int]:
    """Each parameter's owner under the shard rule "whole_parameters", or -1 for a sparse one."""
    return _core.parameter_owners([declare(parameter) for parameter in parameters], world_size)
