"""Typed options for a load and for a run. A backend honours each one that is set, or refuses."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, get_args

import attrs
from attrs import validators

Severity: TypeAlias = Literal["verbose", "info", "warning", "error", "fatal"]
Optimization: TypeAlias = Literal["none", "basic", "extended", "all"]
Precision: TypeAlias = Literal["float32", "float16", "bfloat16"]
Provider: TypeAlias = str | tuple[str, Mapping[str, str]]

_severity = validators.optional(validators.in_(get_args(Severity)))
_positive = validators.optional([validators.instance_of(int), validators.ge(1)])
_list = validators.optional(validators.instance_of((list, tuple)))


@attrs.frozen(kw_only=True)
class LoadOptions:
    """Engine settings for `Runtime.load`. None leaves a setting to asyncinfer.

    Attributes:
        providers: ONNX Runtime execution providers in order of preference, each a name or a
            `(name, options)` pair.
        intra_op_threads: A fixed number of threads inside each engine call.
        inter_op_threads: Threads that run independent nodes side by side.
        spinning: Whether the engine's idle threads spin.
        affinity: The logical CPUs, counted from 0, for each of the engine's extra threads: one
            entry fewer than `intra_op_threads`.
        denormals_as_zero: Treat denormal floats as zero.
        optimization: How far the engine rewrites the graph.
        optimized_model_path: Where to save the rewritten model.
        precision: The least precision that the engine may compute float32 in.
        log_id: The session's name in the engine's log.
        log_severity: The least severity that the engine logs.
        config: The engine's own configuration entries.
        custom_op_libraries: Shared libraries of custom operators.
    """

    providers: Sequence[Provider] | None = attrs.field(default=None, validator=_list)
    intra_op_threads: int | None = attrs.field(default=None, validator=_positive)
    inter_op_threads: int | None = attrs.field(default=None, validator=_positive)
    spinning: bool | None = None
    affinity: Sequence[Sequence[int]] | None = attrs.field(default=None, validator=_list)
    denormals_as_zero: bool | None = None
    optimization: Optimization | None = attrs.field(
        default=None, validator=validators.optional(validators.in_(get_args(Optimization)))
    )
    optimized_model_path: str | os.PathLike[str] | None = None
    precision: Precision | None = attrs.field(
        default=None, validator=validators.optional(validators.in_(get_args(Precision)))
    )
    log_id: str | None = None
    log_severity: Severity | None = attrs.field(default=None, validator=_severity)
    config: Mapping[str, str] | None = None
    custom_op_libraries: Sequence[str | os.PathLike[str]] | None = attrs.field(
        default=None, validator=_list
    )


@attrs.frozen(kw_only=True)
class RunOptions:
    """Engine settings for one run. Runs share an engine call only if theirs are equal.

    Attributes:
        log_tag: The run's name in the engine's log.
        log_severity: The least severity that the engine logs.
        config: The engine's own run configuration entries.
    """

    log_tag: str | None = None
    log_severity: Severity | None = attrs.field(default=None, validator=_severity)
    config: Mapping[str, str] | None = attrs.field(default=None, hash=False)


def chosen(options: LoadOptions | RunOptions) -> set[str]:
    """The names of the options that are set."""
    values = attrs.asdict(options, recurse=False)
    return {name for name, value in values.items() if value is not None}
