"""How a proof ends."""

from collections.abc import Mapping

import attrs


@attrs.frozen
class Layout:
    """Where the rows are: join inputs and cut outputs here, and each request gets its own answer.

    Attributes:
        inputs: The batch axis of each input that has no initializer. None is a shared input:
            requests share a call only if its value is equal.
        outputs: The batch axis of each output (0 for a ZipMap's list). None is an output that is
            the same for all rows, however many there are.
    """

    inputs: Mapping[str, int | None]
    outputs: Mapping[str, int | None]


@attrs.frozen
class Proof:
    """The verdict on a model.

    Attributes:
        layout: None if the rows could not be proved independent.
        reason: One sentence for users.
    """

    layout: Layout | None
    reason: str


class Refusal(Exception):
    """A rule cannot show independence. The message follows the node's name: "mixes the rows"."""


class Unproved(Exception):
    """One choice of batch axes failed. The message is a whole sentence, less its full stop."""


class TooMuchEffort(Exception):
    """The model is past a limit, whatever its axes. The message is as for `Unproved`."""


# What the rules raise, as any Python would, on a node that no engine would run: an input or an
# attribute that is missing, of the wrong type or of the wrong length.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
