"""Any engine, in other processes: children of this one, or Ray actors.

| Module | Job |
|---|---|
| `_protocol` | What a caller and a worker say to each other, and a call's wait for its answer |
| `_worker` | The far end: holds the engine and answers requests |
| `_model` | Keeps a copy of a model, and sends it to workers |
| `_pool` | Lends workers, starts more, and retries the calls of those that die |
| `_backend` | The backend contract, on top of a pool |
| `_process`, `_child`, `_channel` | The transport to a child process |
| `_ray` | The transport to a Ray actor |
"""

from ._process import ProcessBackend
from ._ray import RayBackend

__all__ = ["ProcessBackend", "RayBackend"]
