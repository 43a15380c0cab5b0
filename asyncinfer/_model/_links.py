"""Checks which values of one model may feed which inputs of another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .._errors import InvalidModelError
from .._tensors import Feature
from ._features import signature
from ._names import suggestion
from ._stored import Stored

Link = tuple[Feature, Feature]


def resolve(
    first: Stored, second: Stored, links: Mapping[str, str | Sequence[str]] | None
) -> list[Link]:
    """Each link as the feature that gives and the feature that takes."""
    giver, taker = signature(first.name, first.skeleton), signature(second.name, second.skeleton)
    sources = {f.name: f for f in (*giver.outputs, *giver.inputs, *giver.overridable_inputs)}
    targets = {f.name: f for f in (*taker.inputs, *taker.overridable_inputs)}
    problem = f"cannot join {first.name} to {second.name}"
    if links is None:
        links = {f.name: f.name for f in giver.outputs if f.name in targets}
        if not links and len(giver.outputs) == len(taker.inputs) == 1:
            links = {giver.outputs[0].name: taker.inputs[0].name}
        if not links:
            raise InvalidModelError(
                f"{problem}: give links, to say which of the outputs "
                f"{[f.name for f in giver.outputs]} feed which of the inputs {[*targets]}"
            )
    found: dict[str, Link] = {}
    sizes: dict[str, int] = {}
    for source, fed in links.items():
        if source not in sources:
            hint = suggestion(source, sources) or f"; it has {[f.name for f in giver.outputs]}"
            raise InvalidModelError(f"{problem}: the first has no output {source!r}{hint}")
        for target in [fed] if isinstance(fed, str) else fed:
            if target not in targets:
                hint = suggestion(target, targets) or f"; it has {[*targets]}"
                raise InvalidModelError(f"{problem}: the second has no input {target!r}{hint}")
            if target in found:
                raise InvalidModelError(f"{problem}: the input {target!r} is linked twice")
            found[target] = given, taken = sources[source], targets[target]
            if not fits(given, taken, sizes):
                raise InvalidModelError(
                    f"{problem}: {source!r} is {given.type_text}, "
                    f"but {target!r} must be {taken.type_text}"
                    + "".join(f", with {d} = {sizes[d]}" for d in sizes if d in (taken.shape or ()))
                )
    return [*found.values()]


def fits(given: Feature, taken: Feature, sizes: dict[str, int]) -> bool:
    """Whether some value is both. `sizes` gathers what the taker's named sizes must be."""
    if any(not f.element_type and f.element is None for f in (given, taken)):
        return True
    if (given.kind, given.key_type) != (taken.kind, taken.key_type):
        return False
    if given.element is not None and taken.element is not None:
        return fits(given.element, taken.element, sizes)
    if given.element_type != taken.element_type:
        return False
    if given.shape is None or taken.shape is None:
        return True
    return len(given.shape) == len(taken.shape) and all(
        size == (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted)
        for size, wanted in zip(given.shape, taken.shape, strict=True)
        if isinstance(size, int) and wanted is not None
    )
