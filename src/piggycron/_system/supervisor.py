"""A script that runs the command in its arguments on POSIX, and prints what became of it.

A site that ignores SIGCHLD, or reaps every child, cannot learn an exit status by itself. The script
also kills the command when its own input ends or says so. So a command cannot outlive a killed
worker and overlap the next run. The command's output goes to standard error.
"""

import os
import select
import signal
import sys
from contextlib import suppress


def supervise(argv: list[str]) -> None:
    exits, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        pid = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, 2, 1),
            ],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except OSError as error:
        _say(f"errno {error.errno}")
        return
    _say(f"started {pid}")
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if 0 in select.select([0, exits], [], [])[0]:
            for kill in (os.killpg, os.kill):  # the second in case it left its group
                with suppress(OSError):
                    kill(pid, signal.SIGKILL)
            return
        os.read(exits, 100)
    _say(f"status {os.waitstatus_to_exitcode(ended[1])}")


def _say(line: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, f"{line}\n".encode())


if __name__ == "__main__":
    supervise(sys.argv[1:])
