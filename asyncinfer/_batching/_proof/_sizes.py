"""Sizes that are not known until a request comes.

A size is an int, or a polynomial with integer coefficients. One of its symbols is `ROWS`, the row
count, which is at least 1. Every other symbol is a number that is the same for each request alone
and for their batch. Equal polynomials are equal sizes; unequal ones may or may not be.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TypeAlias, TypeGuard

from ._verdict import Refusal

# A product of symbols, sorted. Symbol 0 is the row count. A positive symbol stands for a length,
# which is never negative, and a negative symbol for any integer.
Monomial: TypeAlias = tuple[int, ...]
Terms: TypeAlias = dict[Monomial, int]

_MAX_TERMS = 8
_MAX_DEGREE = 8
_MAX_COEFFICIENT = 2**62
_MAX_BROADCAST_SOURCES = 32

_symbols = itertools.count(1)


class Polynomial:
    """A size with at least one symbol in it. Arithmetic with ints works as usual."""

    __slots__ = ("broadcast_of", "capped_from", "has_rows", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.has_rows = any(0 in monomial for monomial in terms)
        # Where a lone symbol came from, which lets `broadcast` recognise it later.
        self.broadcast_of: frozenset[Size] = frozenset()
        self.capped_from: Size | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other


Size: TypeAlias = int | Polynomial

ROWS = Polynomial({(0,): 1})


def _terms(size: Size) -> Terms:
    if isinstance(size, Polynomial):
        return size.terms
    return {(): size} if size else {}


def _from_terms(terms: Terms) -> Size:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    size = Polynomial(terms)
    if (
        len(terms) <= _MAX_TERMS
        and max(map(len, terms)) <= _MAX_DEGREE
        and max(map(abs, terms.values())) <= _MAX_COEFFICIENT
    ):
        return size
    return opaque(size)


def some_length() -> Polynomial:
    """A new unknown that is not negative."""
    return Polynomial({(next(_symbols),): 1})


def some_integer() -> Polynomial:
    """A new unknown of either sign."""
    return Polynomial({(-next(_symbols),): 1})


def has_rows(size: object) -> TypeGuard[Polynomial]:
    return isinstance(size, Polynomial) and size.has_rows


def opaque(*operands: Size) -> Polynomial:
    """An unknown function of these sizes, which is shared only if they all are."""
    if any(map(has_rows, operands)):
        raise Refusal("computes with the number of rows")
    return some_integer()


def next_symbol() -> int:
    """A mark for `is_newer`."""
    return next(_symbols)


def is_newer(size: Size, mark: int) -> bool:
    """Whether it holds a symbol made after the mark."""
    return any(abs(symbol) > mark for monomial in _terms(size) for symbol in monomial)


def at_least(size: Size, bound: int) -> bool:
    """Whether `size >= bound` is certain."""
    if not isinstance(size, Polynomial):
        return size >= bound
    least = 0
    for monomial, coefficient in size.terms.items():
        if monomial and (coefficient < 0 or monomial[0] < 0):
            return False
        if not any(monomial):
            least += coefficient
    return least >= bound


def as_length(size: Size) -> Size:
    """The length of an axis that is given as `size`, which an engine may clamp or refuse."""
    if at_least(size, 0):
        return size
    opaque(size)
    return some_length()


def capped(size: Size) -> Polynomial:
    """The smaller of a shared length and some constant that is at least 1."""
    result = some_length()
    result.capped_from = size
    return result


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def divide(size: Size, divisor: Size) -> Size | None:
    """The quotient, if the division is exact whatever the symbols stand for."""
    if divisor == 0:
        return None
    if divisor == 1:
        return size
    # Long division, one leading term at a time.
    by, by_coefficient = _leading_term(divisor)
    quotient: Size = 0
    for _ in range(_MAX_TERMS):
        if size == 0:
            return quotient
        monomial, coefficient = _leading_term(size)
        if coefficient % by_coefficient or any(by.count(s) > monomial.count(s) for s in by):
            return None
        rest = list(monomial)
        for symbol in by:
            rest.remove(symbol)
        term = _from_terms({tuple(rest): coefficient // by_coefficient})
        quotient += term
        size -= term * divisor
    return None


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(_terms(size).items(), key=lambda term: (len(term[0]), term[0]))


def broadcast(a: Size, b: Size) -> Size:
    """The length that two axes broadcast to, if they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if has_rows(a) or has_rows(b):
        raise Refusal("lines up the batch axis with an axis that is not the batch")
    if not isinstance(a, Polynomial):
        return a
    if not isinstance(b, Polynomial):
        return b
    left, right = a.broadcast_of | {a}, b.broadcast_of | {b}
    # min(n, c) against n is n, or an error: a table of positions, cut to the sequence.
    if b in left or b.capped_from in left:
        return a
    if a in right or a.capped_from in right:
        return b
    result = some_length()
    if len(left | right) <= _MAX_BROADCAST_SOURCES:
        result.broadcast_of = left | right
    return result
