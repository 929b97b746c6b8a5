"""Numba's `njit`, which imports Numba at the first call. A process that runs no loop starts much sooner without it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Deferred:
    """This stands in for a compiled function, also within other compiled functions."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.py_func, self._options, self.__doc__ = function, options, function.__doc__

    @cached_property
    def _compiled(self) -> Any:
        import numba

        return numba.njit(**self._options)(self.py_func)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._compiled(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        # Numba asks a global for `_numba_type_`, and for `targetoptions` to inline it.
        return getattr(self._compiled, name)


def njit(**options: Any) -> Callable[[F], F]:
    """Do as `numba.njit` does with these options."""
    return lambda function: cast(F, _Deferred(function, options))
