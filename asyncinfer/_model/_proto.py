"""ONNX's protobuf classes, without `import onnx`.

Importing the `onnx` package takes most of a second and holds the GIL for much of it, which would
stall the loop during a first `load`. Its generated protobuf module needs none of the rest, so it
is run on its own. Protobuf keeps one class for each message, so these are the very classes that
`onnx` exports, whichever is imported first.
"""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING


def _load_generated_module() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    assert package is not None
    assert package.submodule_search_locations is not None
    spec = importlib.machinery.PathFinder.find_spec(
        "onnx.onnx_ml_pb2", package.submodule_search_locations
    )
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx.onnx_ml_pb2 as pb
else:
    pb = _load_generated_module()

__all__ = ["pb"]
