"""Starts hyperhooks from the variable alone. `hyperhooks.pth` calls this when Python starts."""

from __future__ import annotations

import atexit
import os
import sys

from hyperhooks.runtime.imports import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_waiting = False


def activate() -> None:
    """Start once the script has imported torch, so that variables which it sets first still count."""
    global _waiting
    if "torch" in sys.modules:
        _start()
        return
    if _waiting:
        return
    _waiting = True
    depth = 0

    def around(name: str, load: Callable[[], None]) -> None:
        # If one of our own modules is what imports torch, it has to finish loading first.
        nonlocal depth
        depth += 1
        try:
            load()
        finally:
            depth -= 1
        if not depth and "torch" in sys.modules:
            watcher.remove()
            _start()

    watcher = ImportWatcher(lambda name: name == "torch" or name.startswith("hyperhooks."), around)


def _start() -> None:
    if os.environ.get("HYPERHOOKS", "").strip().lower() in ("", "0", "false", "off", "no"):
        return
    from hyperhooks.files import InputError

    try:
        from hyperhooks.wiring.session import start_from_variable

        start_from_variable()
    except InputError as error:
        print(f"hyperhooks: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except Exception as error:
        print(
            f"hyperhooks: it cannot start ({error!r}), so nothing is checked. Training goes on.",
            file=sys.stderr,
        )
        if "strict" in os.environ["HYPERHOOKS"].lower():
            from hyperhooks.wiring.exit_status import exit_with_failure

            atexit.register(exit_with_failure)
