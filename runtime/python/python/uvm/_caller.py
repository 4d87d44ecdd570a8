"""Where the program called the package from, for traces."""

import sys
import traceback


def find() -> tuple[str, int]:
    """The file and line of the innermost frame that is not the package's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("uvm", "contextlib"):
            return frame.f_code.co_filename.encode(errors="replace").decode(), line or 0
    return "<unknown>", 0
