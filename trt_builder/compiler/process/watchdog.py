"""How long a build may go without a sign of life."""

import faulthandler
import threading
import time

from ...core.settings import number

DEFAULT_SECONDS = 900


def patience() -> int:
    return number("TRT_BUILDER_TIMEOUT", DEFAULT_SECONDS, least=1)


def end_if_frozen() -> None:
    """End this process if it hangs in native code, which also stops the thread that watches the host.

    The timer of `faulthandler` needs no such lock. It is slower than the host, which has the better message.
    """
    seconds = min(2 * patience(), threading.TIMEOUT_MAX / 2)

    def put_off() -> None:
        while True:
            time.sleep(seconds / 10)
            faulthandler.dump_traceback_later(seconds, exit=True)

    faulthandler.dump_traceback_later(seconds, exit=True)
    threading.Thread(target=put_off, daemon=True).start()
