"""A schema's numbers, in a form that llguidance enforces correctly.

It reads each number as a float64, and reads it exactly only if it is short: a whole number up to
2**53, or one of 15 digits. A bound that is longer is moved inwards, so that no answer breaks it.
"""

import math
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Decimal
from typing import Any

LARGEST_EXACT, LARGEST_INT64 = 2**53, 2**63 - 1
DIGITS, DECIMAL_PLACES = 15, 22
INT64_SPACING = 1024  # Every multiple of this in an int64 is a float64 too.

LARGEST_DIVISOR = 10_000  # The matcher needs a state for each remainder and each digit of a bound.


def check_divisor(divisor: float) -> None:
    """Raises a ValueError if a `multipleOf` is too much for the matcher beside a bound."""
    exact = Decimal(str(divisor)).normalize()
    if exact.scaleb(max(-int(exact.as_tuple().exponent), 0)) > LARGEST_DIVISOR:
        raise ValueError(
            f"a multipleOf of {divisor!s:.40} cannot be enforced beside a minimum or a maximum; "
            "use a smaller one, or list the numbers in an enum"
        )


def check_constant(value: Any) -> None:
    """Raises a ValueError if a `const` or an `enum` has a number that would come out as another."""
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            check_constant(each)
    elif type(value) in (int, float):
        exact = Decimal(str(value))
        if abs(exact) > LARGEST_EXACT or exact % _last_place(exact):
            raise _too_long(value)


def bound(keyword: str, value: float, is_exclusive: bool, is_integer: bool) -> dict[str, Any]:
    """Returns a schema for the numbers on one side of a bound.

    Args:
        keyword: "minimum" or "maximum".
        value: The bound.
        is_exclusive: Whether the bound itself is left out.
        is_integer: Whether the schema allows only whole numbers.
    """
    sign = 1 if keyword == "maximum" else -1
    top = Decimal(str(sign * value))  # A lower bound is an upper bound of the negated number.
    if top < -LARGEST_EXACT + is_exclusive or (top > LARGEST_EXACT and not is_integer):
        raise _too_long(value)
    if is_integer:
        whole = min(math.ceil(top) - 1 if is_exclusive else math.floor(top), LARGEST_INT64)
        # llguidance's own conversion to an int64 stops at the largest, so that one is exact.
        if whole > LARGEST_EXACT and sign * whole != LARGEST_INT64:
            whole -= whole % INT64_SPACING
        return {keyword: sign * whole}
    # An exclusive bound is made inclusive, or 0.99999999999999999 would pass and be read as 1.
    place = _last_place(top)
    top = top.quantize(place, ROUND_CEILING) - place if is_exclusive else top
    top = top.quantize(place, ROUND_FLOOR).normalize()
    # llguidance leaves out the numbers that its bound begins with, such as 0.2 under 0.25.
    places = range(1, -int(top.as_tuple().exponent)) if top > 0 else ()
    shorter = {_as_json(sign * top.quantize(Decimal(10) ** -n, ROUND_DOWN)) for n in places}
    limit = {keyword: _as_json(sign * top)}
    return {"anyOf": [limit, {"enum": sorted(shorter)}]} if shorter else limit


def _last_place(number: Decimal) -> Decimal:
    """The value of the last digit that llguidance reads exactly, in a number of this size."""
    exponent = number.adjusted() + 1 - DIGITS if number else -DECIMAL_PLACES
    return Decimal(10) ** min(max(exponent, -DECIMAL_PLACES), 0)


def _as_json(number: Decimal) -> float:
    return float(number) if number % 1 else int(number)


def _too_long(value: float) -> ValueError:
    return ValueError(
        f"the number {value!s:.40} has too many digits to be enforced exactly; round it, leave it "
        "out, or ask for a string"
    )
