"""Where `claude` or `nestguard` is a shell function, `claude & kill $!` kills only a subshell.

So the function marks its call, and the program ends when the shell that waits for it is gone.
"""

import os
import time

_VARIABLE = "NESTGUARD_CALLING_SHELL"
_POLL_SECONDS = 0.1
# For a shim, which starts long before Python could look at its parent.
RECORD_PID = f'[ -z "${{{_VARIABLE}-}}" ] || export {_VARIABLE}=$PPID'


def function(name: str, program: str) -> str:
    """For bash and zsh. Without the `return`, a subshell may replace itself with the program."""
    return f'function {name} {{ {_VARIABLE}=1 {program} "$@"; return; }}'


def end_with_it() -> None:
    if not (pid := os.environ.pop(_VARIABLE, "")):
        return
    import signal
    import threading

    def watch() -> None:
        while str(os.getppid()) == pid:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
