import atexit
import os
import sys

from hotlap.cli import main
from hotlap.processes.torchrun import rank_and_size

if __name__ == "__main__":
    code = main()
    if rank_and_size()[1] > 1:
        # gloo's threads can abort an interpreter that is shutting down, and fail a finished run.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
