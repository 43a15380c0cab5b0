"""What users say about batching, and what they are told."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
from attrs import validators


@attrs.frozen
class Batching:
    """What a graph cannot show by itself. Pass it to `Runtime.load` as `batching=`.

    Attributes:
        axes: The batch axis of inputs or outputs, by name; None marks one that all rows share.
            Where the proof then fails, this is your word that rows are independent.
        pad: The value to pad with, by dimension name or by `(input, axis)`. This is your word
            that the model ignores the padding. Outputs are trimmed back.
        max_size: The most rows in one engine call.
        exact: False accepts that an answer may depend on the other rows of its batch.
    """

    axes: Mapping[str, int | None] | None = None
    pad: Mapping[str | tuple[str, int], Any] | None = None
    max_size: int | None = attrs.field(
        default=None, validator=validators.optional([validators.instance_of(int), validators.ge(1)])
    )
    exact: bool = True


@attrs.frozen
class BatchingVerdict:
    """Whether a graph's requests may share engine calls, and why.

    Attributes:
        enabled: Whether they may. They do so only where it is measured to pay.
        reason: What shows it, or the node that stands in the way.
    """

    enabled: bool
    reason: str
