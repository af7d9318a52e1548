"""A patch of a module or a class is seen by every thread, but is meant for one."""

from __future__ import annotations

import threading
from typing import Any, Callable


def in_this_thread(wrapper: Callable[..., Any], with_autograd: bool = False) -> Callable[..., Any]:
    """Limit a wrapper for ``Patches.wrap`` to the calling thread. Others get the original.

    Args:
        with_autograd: Include threads that Python did not start. On a GPU, backward runs in those.
    """
    owner = threading.current_thread()

    def choose(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        if thread is owner or (with_autograd and type(thread).__name__ == "_DummyThread"):
            return wrapper(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return choose
