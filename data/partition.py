"""Complementary partitions (Shi et al., 2020): how a number is split into one row of each of several tables."""

import math
from typing import Any, Self

from pydantic import BaseModel


def _root(ids: int, parts: int) -> int:
    """Return the smallest radix whose `parts`-th power reaches `ids`."""
    radix = max(1, int(ids ** (1 / parts)) - 1)
    while radix**parts < ids:
        radix += 1
    return radix


class Partition(BaseModel, frozen=True):
    """A partition sends number `i` to row `i // divisors[j] % sizes[j]` of table `j`."""

    divisors: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def modulo(cls, rows: int) -> Self:
        """Use one table, which is full if it has a row for each id, and the hashing trick otherwise."""
        return cls(divisors=(1,), sizes=(rows,))

    @classmethod
    def mixed_radix(cls, ids: int, parts: int = 2, radix: int | None = None) -> Self:
        """Split a number into digits, the top one as large as needed. Two parts are the quotient and the remainder."""
        radix = radix or _root(ids, parts)
        divisors = tuple(radix**power for power in reversed(range(parts)))
        return cls(divisors=divisors, sizes=(-(-ids // divisors[0]), *[radix] * (parts - 1)))

    @classmethod
    def chinese_remainder(cls, ids: int, parts: int = 2, radix: int | None = None) -> Self:
        """Split a number into its remainders by pairwise coprime moduli whose product reaches `ids`.

        All moduli but the first are near `radix`.
        """
        moduli: list[int] = []
        for part in range(parts):
            modulus = radix or _root(ids, parts) if part < parts - 1 else -(-ids // math.prod(moduli))
            while math.gcd(modulus, math.prod(moduli)) != 1:
                modulus += 1
            moduli.append(modulus)
        return cls(divisors=(1,) * parts, sizes=tuple(reversed(moduli)))

    def grown(self, before: int, ids: int) -> Self | None:
        """Return a partition with room for `ids` numbers that does not move the first `before`.

        Return None for Chinese remainders that have run out of room, since they cannot grow.
        """
        capacity = math.prod(self.sizes)
        if ids <= capacity or capacity < before:  # The hashing trick shares rows as it is.
            return self
        if len(self.sizes) > 1 and self.divisors[0] == 1:
            return None
        return self.model_copy(update={"sizes": (-(-ids // self.divisors[0]), *self.sizes[1:])})

    def split(self, numbers: Any) -> list[Any]:
        """Split integers, or a NumPy array or tensor of them, in exact integer arithmetic."""
        quotients = [numbers // divisor if divisor > 1 else numbers for divisor in self.divisors]
        # NumPy vectorises a division by a constant, but not a remainder.
        return [quotient - quotient // size * size for quotient, size in zip(quotients, self.sizes, strict=True)]
