"""`python -m actorpp`: the program's commands, with transformers' own layers at hand."""

import signal
import sys

from actorpp import _core

if __name__ == "__main__":
    # As in the plain program, until that sets its own handlers.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    arguments = [word.encode(errors="surrogateescape") for word in sys.argv[1:]]
    sys.exit(_core.run_command_line([sys.executable, "-m", "actorpp"], arguments))
