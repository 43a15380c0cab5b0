"""May these rows share a call? The proof, and the merging, padding and splitting. All pure."""

from ._declaration import Batching, BatchingVerdict
from ._merger import Merger
from ._packing import RECORD, Packing
from ._plan import Findings, Form, Plan, plan_batching, study
from ._proof import prove
from ._rows import Uncut, join_parts, merge, slice_rows

__all__ = [
    "RECORD",
    "Batching",
    "BatchingVerdict",
    "Findings",
    "Form",
    "Merger",
    "Packing",
    "Plan",
    "Uncut",
    "join_parts",
    "merge",
    "plan_batching",
    "prove",
    "slice_rows",
    "study",
]
