"""What every backend must do, checked through the `Backend` and `Session` contract alone."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from .._errors import InvalidModelError, RunError, UnsupportedError
from .._model._source import open_source
from .._tensors import DeviceTensor, Value, element_dtype
from .._values import close_enough
from ..backends import Backend, Call, LoadOptions, Session
from ._models import WIDTH, floats, fragile, layer, parse, slow

if TYPE_CHECKING:
    from .._model._source import ModelLike

CHECKS: dict[str, Callable[[Backend], None]] = {}
_WEIGHTS = floats(64, 32, seed=1)


def _check(function: Callable[[Backend], None]) -> Callable[[Backend], None]:
    CHECKS[function.__name__] = function
    return function


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise AssertionError(rule)


def _require_equal(actual: Value, expected: Value) -> None:
    _require(close_enough(expected, actual), f"expected {expected!r}, got {actual!r}")


@contextlib.contextmanager
def _raises(*errors: type[Exception]) -> Iterator[None]:
    with contextlib.suppress(*errors):
        yield
        raise AssertionError(f"expected {' or '.join(error.__name__ for error in errors)}")


def _loaded(
    backend: Backend, model: ModelLike, threads: int = 1
) -> contextlib.AbstractContextManager[Session]:
    with open_source(model) as source:
        return contextlib.closing(backend.load(source, LoadOptions(), Call(threads)))


def _run(session: Session, **inputs: Value) -> Value:
    (result,) = session.run(inputs, ["y"], Call())
    return result


def _check_layer(session: Session, rows: int, threads: int = 1) -> None:
    x = floats(rows, 64, seed=rows)
    _require_equal(session.run({"x": x}, ["y"], Call(threads)), [np.maximum(x @ _WEIGHTS, 0)])


@_check
def describes_itself(backend: Backend) -> None:
    info = backend.info
    _require(info.name and info.available, "info must have a name, and be available")
    _require(info.device_type in ("cpu", "gpu", "npu"), f"unknown device type {info.device_type}")
    _require(info.supports(layer(_WEIGHTS)), "info.supports must accept MatMul and Relu")


@_check
def computes_in_float32(backend: Backend) -> None:
    with _loaded(backend, layer(_WEIGHTS)) as session:
        for rows in (1, 7, 64, 1):
            _check_layer(session, rows)


@_check
def returns_outputs_in_the_order_asked(backend: Backend) -> None:
    x = floats(3, 64)
    product = x @ _WEIGHTS
    with _loaded(backend, layer(_WEIGHTS)) as session:
        results = session.run({"x": x}, ["product", "y"], Call())
        _require_equal(results, [product, np.maximum(product, 0)])


@_check
def reads_any_layout_and_leaves_inputs_alone(backend: Backend) -> None:
    x = floats(6, 64)
    read_only = x.copy()
    read_only.flags.writeable = False
    arrays = [x, read_only, np.asfortranarray(x), x[::-2], np.broadcast_to(x[0], (6, 64))]
    with _loaded(backend, layer(_WEIGHTS)) as session:
        for array in arrays:
            _require_equal(_run(session, x=array), np.maximum(array @ _WEIGHTS, 0))
    _require(np.array_equal(x, floats(6, 64)), "an input was changed")


@_check
def outputs_belong_to_the_caller(backend: Backend) -> None:
    model = parse(
        """shared (float[n] x) => (float[n] y, float[n] again, float[2] stored) {
            y = Identity(x)
            again = Identity(y)
            stored = Identity(w)
        }""",
        w=floats(2),
    )
    held = []
    with _loaded(backend, model) as session:
        for seed in range(3):
            x = floats(5, seed=seed)
            y, again, stored = session.run({"x": x}, ["y", "again", "stored"], Call())
            _require_equal(stored, floats(2))
            y[:] = stored[:] = 0
            _require_equal(x, floats(5, seed=seed))
            x[:] = 0
            held.append(again)
    _require_equal(held, [floats(5, seed=seed) for seed in range(3)])


@_check
def passes_scalars_and_plain_types(backend: Backend) -> None:
    for name, dtype in {"float": "f4", "int32": "i4", "int64": "i8", "uint8": "u1"}.items():
        with _loaded(
            backend, parse(f"g ({name} x) => ({name} y) {{ y = Identity(x) }}")
        ) as session:
            _require_equal(_run(session, x=np.array(7, dtype)), np.array(7, dtype))


@_check
def passes_the_values_that_it_claims(backend: Backend) -> None:
    row = np.array([1.5, -2, 3], np.float32)
    samples: dict[str, tuple[str, list[Value]]] = {
        "float16": ("float16[n]", [row.astype(np.float16)]),
        "bfloat16": ("bfloat16[n]", [row.astype(element_dtype(onnx.TensorProto.BFLOAT16))]),
        "strings": ("string[n]", [np.array(["naïve", "", "a\0b"], object)]),
        "sequences": ("seq(float[n])", [[row, row * 2], []]),
        "optionals": ("optional(float[n])", [row, None]),
    }
    for capability in sorted(backend.info.capabilities & samples.keys()):
        declared, values = samples[capability]
        model = parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
        with _loaded(backend, model) as session:
            for value in values:
                _require_equal(_run(session, x=value), value)
    if "maps" in backend.info.capabilities:
        model = parse(
            """g (float[n, 3] x) => (seq(map(int64, float)) y) {
                y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5, 6]> (x)
            }"""
        )
        with _loaded(backend, model) as session:
            _require_equal(_run(session, x=row[None]), [{4: 1.5, 5: -2.0, 6: 3.0}])


@_check
def is_right_or_refuses(backend: Backend) -> None:
    large, empty = np.array([2**40 + 1, 3]), np.zeros((0, 2), np.float32)
    text = np.array("a", object)
    cases = [
        ("g (int64[n] x) => (int64[n] y) { y = Add(x, x) }", large, large * 2),
        ("g (int64[n] x) => (int64[n] y) { y = Mul(x, x) }", np.array([10**5]), np.array([10**10])),
        ("g (double[n] x) => (double[n] y) { y = Add(x, x) }", np.array([0.1]), np.array([0.2])),
        ("g (float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }", empty, empty),
        ("g (string x) => (string y) { y = Identity(x) }", text, text),
    ]
    for graph, x, expected in cases:
        with (
            contextlib.suppress(UnsupportedError, RunError),
            _loaded(backend, parse(graph)) as each,
        ):
            _require_equal(_run(each, x=x), expected)


@_check
def refuses_an_index_out_of_range(backend: Backend) -> None:
    table = floats(4)
    model = parse("g (int64[n] x) => (float[n] y) { y = Gather(w, x) }", w=table)
    with contextlib.suppress(UnsupportedError), _loaded(backend, model) as session:
        for index in (4, -5, 2**32):
            with _raises(RunError):
                _run(session, x=np.array([0, index]))
            _require_equal(_run(session, x=np.array([3, -4])), table[[3, -4]])


@_check
def refuses_an_unknown_operator(backend: Backend) -> None:
    model = parse("g (float[n] x) => (float[n] y) { y = unknown.Mystery(x) }")
    with _raises(UnsupportedError, InvalidModelError), _loaded(backend, model):
        pass
    support = backend.info.supports(model)
    _require(not support and support.reason, "supports must say no, and why")


def _check_fragile(session: Session, rows: int) -> None:
    x, z = floats(rows, 1), floats(rows, 1, seed=1)
    _require_equal(_run(session, x=x, z=z), np.maximum(x, 0) + z)


@_check
def is_right_after_an_error(backend: Backend) -> None:
    with _loaded(backend, fragile()) as session:
        for rows in (2, 5, 9):
            _check_fragile(session, rows)
            with _raises(RunError):
                _run(session, x=floats(rows + 1, 1), z=floats(rows + 2, 1))
            _check_fragile(session, rows)


@_check
def keeps_concurrent_calls_apart(backend: Backend) -> None:
    def caller(number: int) -> None:
        for turn in range(40):
            if (number, turn % 10) == (0, 5):
                with _raises(RunError):
                    _run(session, x=floats(3, 1), z=floats(2, 1))
            _check_fragile(session, 1 + number + turn % 3)

    with _loaded(backend, fragile(), threads=2) as session, ThreadPoolExecutor(4) as pool:
        list(pool.map(caller, range(4)))


@_check
def widens_and_trims_between_calls(backend: Backend) -> None:
    with _loaded(backend, layer(_WEIGHTS), threads=2) as session, ThreadPoolExecutor(1) as pool:
        widening = pool.submit(session.widen)
        while not widening.done():
            _check_layer(session, 3)
        for threads in (1, 2) if widening.result() else (1,):
            _check_layer(session, 500, threads)
            session.trim()
            _check_layer(session, 2, threads)


@_check
def stops_a_run_and_is_right_afterwards(backend: Backend) -> None:
    if "cancel_run" not in backend.info.capabilities:
        return
    depth, small = 200, floats(2, WIDTH)
    expected = np.roll(np.maximum(small, 0), depth, axis=1)
    with _loaded(backend, slow(depth)) as session:
        _require_equal(_run(session, x=small), expected)
        # A backend may finish a short call instead, so the work grows until a stop lands in it.
        for rows in (256, 2048, 16384):
            call = Call()
            timer = threading.Timer(0.02, call.stop)
            timer.start()
            try:
                session.run({"x": floats(rows, WIDTH)}, ["y"], call)
            except RunError:
                _require(call.stopped, "a run failed before it was stopped")
                break
            finally:
                timer.join()
        else:
            raise AssertionError("it claims cancel_run, but every stopped run finished")
        _require_equal(_run(session, x=small), expected)


@_check
def a_late_stop_touches_no_other_call(backend: Backend) -> None:
    with _loaded(backend, layer(_WEIGHTS)) as session:
        call = Call()
        session.run({"x": floats(1, 64)}, ["y"], call)
        for rows in (1, 2):
            call.stop()
            _check_layer(session, rows)


@_check
def outlives_the_model_files(backend: Backend) -> None:
    for is_external in (False, True):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "layer.onnx")
            onnx.save(layer(_WEIGHTS), path, save_as_external_data=is_external, location="weights")
            loaded = _loaded(backend, path, threads=2)
            for file in Path(folder).iterdir():
                with file.open("r+b") as opened:
                    opened.write(bytes(file.stat().st_size))
        with loaded as session:
            _check_layer(session, 2)
            _check_layer(session, 2, threads=2 if session.widen() else 1)


@_check
def has_the_memory_that_it_claims(backend: Backend) -> None:
    x = floats(3, 64)
    for kind in ("device", "pinned"):
        if kind not in backend.info.memory_types:
            with _raises(UnsupportedError):
                backend.allocate(x.shape, x.dtype, pinned=kind == "pinned")
            continue
        buffer = backend.allocate(x.shape, x.dtype, pinned=kind == "pinned")
        _require(isinstance(buffer, DeviceTensor) == (kind == "device"), f"{kind} gave {buffer!r}")
        if isinstance(buffer, DeviceTensor):
            buffer.write(x)
            _require_equal(buffer.numpy(), x)
        else:
            buffer[:] = x
        with _loaded(backend, layer(_WEIGHTS)) as session:
            (kept,) = session.run({"x": buffer}, ["product"], Call(keep_on_device=["product"]))
        if kind == "device":
            _require(isinstance(kept, DeviceTensor), "keep_on_device must give a DeviceTensor")
        _require_equal(kept.numpy() if isinstance(kept, DeviceTensor) else kept, x @ _WEIGHTS)


@_check
def loads_again_after_closing(backend: Backend) -> None:
    backend.close()
    with _loaded(backend, layer(_WEIGHTS)) as session:
        _check_layer(session, 1)
