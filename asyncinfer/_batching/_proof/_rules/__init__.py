"""The rules, one module for each family of operators. Importing this fills `RULES`."""

from . import (  # noqa: F401
    _attention,
    _classical,
    _control,
    _coupled,
    _elementwise,
    _indexing,
    _linear,
    _reductions,
    _sequences,
    _shapes,
    _spatial,
)
