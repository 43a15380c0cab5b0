"""May these rows share a call? The proof, and the merging, padding and splitting. All pure."""

from ._declaration import Batching, BatchingVerdict
from ._merger import Merger
from ._plan import Findings, Form, Plan, plan_batching
from ._proof import cost_follows_shapes, prove
from ._rows import join_parts, slice_rows

__all__ = [
    "Batching",
    "BatchingVerdict",
    "Findings",
    "Form",
    "Merger",
    "Plan",
    "cost_follows_shapes",
    "join_parts",
    "plan_batching",
    "prove",
    "slice_rows",
]
