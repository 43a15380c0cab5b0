"""`Model`: an ONNX model as an immutable value."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from .._tensors import Feature
from . import _read, _walk, _write
from ._features import signature, text
from ._proto import pb
from ._spans import Span, chunks
from ._stored import Stored
from ._walk import Float16Use

__all__ = ["Float16Use", "Model"]


_V = TypeVar("_V")


class _Lenient(Mapping[str, _V]):
    """A read-only mapping that also finds a key by any spelling that `fold` makes the same."""

    def __init__(self, entries: dict[str, _V], fold: Callable[[str], str]) -> None:
        self._entries = entries
        self._fold = fold
        self._folded = {fold(key): value for key, value in entries.items()}

    def __getitem__(self, key: str) -> _V:
        if key in self._entries:
            return self._entries[key]
        if isinstance(key, str) and self._fold(key) in self._folded:
            return self._folded[self._fold(key)]
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


class Model:
    """An immutable ONNX model. Get one from `Model.load` or `ModelBuilder.build`.

    It needs no engine, and its methods block. `Runtime.load` accepts it.
    """

    __slots__ = ("_signature", "_stored")

    def __init__(self, stored: Stored) -> None:
        if not isinstance(stored, Stored):
            raise TypeError("use Model.load(...) to read a model")
        self._stored = stored
        self._signature = signature(stored.name, stored.skeleton)

    @classmethod
    def load(
        cls, model: str | os.PathLike[str] | bytes | bytearray | memoryview | pb.ModelProto | Model
    ) -> Model:
        """Read a model from a path, bytes or a `ModelProto`.

        External weights stay on disk, unread, and may even be absent until they are needed.

        Raises:
            FileNotFoundError: There is no such file.
            InvalidModelError: It is not a whole ONNX model, or names weights outside its folder.
        """
        if isinstance(model, Model):
            return model
        if isinstance(model, str | os.PathLike):
            with _read.open_file(Path(model), None, keep=True) as stored:
                return cls(stored)
        if isinstance(model, pb.ModelProto):
            model = b"".join(chunks(_read.proto_pieces(model, None)))
        if not isinstance(model, bytes | bytearray | memoryview):
            raise not_a_model(model)
        return cls(_read.read(Span.of(bytes(model)), None))

    @property
    def name(self) -> str:
        """The name of its graph."""
        return text(self._stored.skeleton.graph.name)

    @property
    def author(self) -> str:
        """Who or what made it: ONNX's producer name."""
        return text(self._stored.skeleton.producer_name)

    @property
    def domain(self) -> str:
        """Its namespace, such as `"com.example"`."""
        return text(self._stored.skeleton.domain)

    @property
    def description(self) -> str:
        """Its documentation string."""
        return text(self._stored.skeleton.doc_string)

    @property
    def version(self) -> int:
        """The version that its author gave it."""
        return self._stored.skeleton.model_version

    @property
    def ir_version(self) -> int:
        """The version of the ONNX file format that it uses."""
        return self._stored.skeleton.ir_version

    @property
    def metadata(self) -> Mapping[str, str]:
        """Its metadata. Keys ignore letter case."""
        entries = self._stored.skeleton.metadata_props
        return _Lenient({text(entry.key): text(entry.value) for entry in entries}, str.casefold)

    @property
    def opsets(self) -> Mapping[str, int]:
        """The opset version of each domain. The default one is `""`, also found as `"ai.onnx"`."""
        return _Lenient(_walk.opsets(self._stored.skeleton), _walk.standard_domain)

    @property
    def inputs(self) -> tuple[Feature, ...]:
        """The inputs that a caller must give."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Feature, ...]:
        """Its outputs."""
        return self._signature.outputs

    @property
    def overridable_inputs(self) -> tuple[Feature, ...]:
        """The inputs that have a default value, which a caller may override."""
        return self._signature.overridable_inputs

    def float16_uses(self) -> tuple[Float16Use, ...]:
        """Each place where it uses float16, in subgraphs and functions too."""
        return _walk.float16_uses(self._stored.skeleton)

    def replace(
        self,
        *,
        name: str | None = None,
        author: str | None = None,
        domain: str | None = None,
        description: str | None = None,
        version: int | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Model:
        """A copy with the given fields changed. `metadata` replaces all of the metadata."""
        stored = self._stored.copy()
        changes = pb.ModelProto(
            graph=pb.GraphProto(name=name),
            producer_name=author,
            domain=domain,
            doc_string=description,
            model_version=version,
        )
        if metadata is not None:
            del stored.skeleton.metadata_props[:]
            # In `{**model.metadata, "KEY": new}` the later spelling stands in for the earlier.
            for key, value in {str.casefold(k): (k, v) for k, v in metadata.items()}.values():
                if not isinstance(value, str):
                    raise TypeError(f"metadata {key!r} must be a str, got {type(value).__name__}")
                changes.metadata_props.add(key=key, value=value)
        stored.skeleton.MergeFrom(changes)
        return Model(Stored(name or stored.name, stored.skeleton, stored.payloads))

    def join(
        self,
        second: Model,
        links: Mapping[str, str | Sequence[str]] | None = None,
        *,
        keep_outputs: bool = False,
        prefix: str | None = None,
    ) -> Model:
        """A model that runs this one and then `second`. Neither is changed.

        Inputs and outputs keep their names. Where two clash, the second model's gains `_2`.

        Args:
            second: The model to run afterwards. Its unlinked inputs become inputs of the result.
            links: Maps an output (or an input) of this model to the input of `second` that it
                feeds, or to several. By default outputs feed inputs of the same name, or else a
                sole output feeds a sole input.
            keep_outputs: Keep this model's unlinked outputs, ahead of those of `second`.
            prefix: Put this before the names of the inputs and outputs that come from `second`.

        Raises:
            InvalidModelError: A link has an unknown name, or its types or shapes disagree.
            UnsupportedError: The opsets differ, and a node cannot be converted to the newer one.
        """
        from ._join import join

        return Model(join(self._stored, Model.load(second)._stored, links, keep_outputs, prefix))

    def save(self, path: str | os.PathLike[str], *, external_weights: bool | None = None) -> None:
        """Write it to `path`, atomically: a reader finds the old model or the new, whole.

        Args:
            path: The file to write.
            external_weights: Whether large tensors go in a second file, `<path>.data`. By default
                those that were external stay so, and all move there if the model is past 2 GB.
                If that name holds other weights, a numbered name is used.

        Raises:
            InvalidModelError: A weights file is missing, or has changed since `load`.
        """
        _write.save(self._stored, Path(path), external_weights)

    def to_proto(self) -> pb.ModelProto:
        """A new, self-contained `onnx.ModelProto`. External weights are read into it."""
        stored = self._stored.copy()
        stored.checked_files()
        stored.fill_in(math.inf)
        return stored.skeleton

    def __reduce__(self) -> tuple[object, ...]:
        return Model.load, (self.to_proto(),)

    def __repr__(self) -> str:
        def listed(features: tuple[Feature, ...]) -> str:
            return ", ".join(f"{feature.name}: {feature.type_text}" for feature in features)

        return f"<Model {self.name!r}: ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def not_a_model(value: object) -> TypeError:
    return TypeError(f"a model is a path, bytes, ModelProto or Model, not {type(value).__name__}")
