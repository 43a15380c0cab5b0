"""Every error that asyncinfer raises. Each says whose problem it is."""


class AsyncInferError(Exception):
    """The base of all asyncinfer errors."""


class InvalidModelError(AsyncInferError, ValueError):
    """The model is damaged, is not ONNX, or breaks ONNX's rules."""


class UnsupportedError(AsyncInferError):
    """The model or option is valid, but the backend cannot honour it."""


class InvalidInputError(AsyncInferError, ValueError):
    """A value does not fit the input or output that it was given for."""


class BatchingError(AsyncInferError):
    """A `Batching` declaration does not hold for this model."""


class RunError(AsyncInferError):
    """The engine failed on this request. The engine's own error is the cause."""


class BackendUnavailableError(AsyncInferError):
    """A backend is not installed, has no device, or stopped working."""


class OverloadedError(AsyncInferError):
    """The graph's queue is full."""


class BrokenFenceError(AsyncInferError):
    """A fence failed or was cancelled. The first failure, if any, is the cause."""


class InvalidStateError(AsyncInferError):
    """The call makes no sense in the object's present state, such as a second `signal()`."""


class ClosedError(AsyncInferError):
    """The runtime, graph or stream is closed, or belongs to the process before a fork."""
