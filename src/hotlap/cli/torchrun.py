"""`--nproc`: this same command, once for each rank, under torchrun on this machine."""

import logging
import os
import socket
import sys
from collections.abc import Sequence

from hotlap.errors import BadInput, HotlapError
from hotlap.machine.limits import usable_cores

# Elsewhere gloo finds an interface by the host's name.
_LOOPBACKS = {"linux": "lo", "darwin": "lo0"}


def run_ranks(count: int, argv: Sequence[str]) -> None:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    if loopback := _LOOPBACKS.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    logging.disable(logging.ERROR)  # the ranks report their own errors
    options = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = run.parse_args([*options, "--module", "hotlap"])
    arguments.training_script_args = list(argv)  # torchrun would take some for its own
    try:
        run.run(arguments)
    except SignalException:
        raise KeyboardInterrupt from None
    except ChildFailedError as error:
        failures = sorted(error.failures.items(), key=lambda item: item[1].exitcode in (1, -15))
        rank, code = failures[0][0], failures[0][1].exitcode
        how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
        raise (BadInput if code == BadInput.exit_code else HotlapError)(
            f"rank {rank} {how}"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
