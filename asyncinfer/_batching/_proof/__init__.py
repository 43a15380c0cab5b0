"""May requests to this model share a call? A proof that its rows are independent.

The graph is run on abstract values instead of numbers. Read in this order:

- `_sizes`: sizes as polynomials in the row count and in unknowns that all requests share.
- `_values`: tensors that are shared or have rows, and the invariant that every rule keeps.
- `_node` and `_rules`: what a rule sees, and one module for each family of operators.
- `_folding`: arithmetic on small vectors of sizes, the one place where the row count is a number.
- `_row_numbers`: indices made from `arange(rows)` that read each row's own part.
- `_interpreter`: runs graphs, subgraphs and functions, within the limits of `_effort`.
- `_search`: finds the batch axes to run it with.
"""

from ._cost import cost_follows_shapes
from ._search import prove
from ._verdict import Layout, Proof

__all__ = ["Layout", "Proof", "cost_follows_shapes", "prove"]
