"""Sharing SIGSEGV with `faulthandler`, where faults are served by signals."""

import contextlib
import faulthandler
import functools
from collections.abc import Callable
from typing import Any

from . import _native
from ._errors import Error


def _then_reclaim(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        # A forked child has no managed memory to serve.
        with contextlib.suppress(Error):
            _native.check_process()
        return result

    return wrapped


@functools.cache
def stay_ahead_of_faulthandler() -> None:
    """Has uvm's handler put in front again whenever `faulthandler` changes the signal's.

    That module never passes a signal on, and an extension cannot see it install its handler.
    """
    faulthandler.enable = _then_reclaim(faulthandler.enable)
    faulthandler.disable = _then_reclaim(faulthandler.disable)
