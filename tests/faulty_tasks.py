"""A task for worker processes that misbehaves as its case's name says."""

import os
import signal
import time

from jaxgraph.driver.status import Status

_leaked = []


def misbehave(case):
    result = case.new_result()
    result.phases_ms["start"] = time.monotonic()
    if case.name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif case.name == "kill the worker":  # of a cluster, which is this process's parent
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    elif case.name == "hang":
        time.sleep(600)
    elif case.name == "leak":
        _leaked.append(b"x" * (64 << 20))
    elif case.name == "pool":
        result.message = os.environ["PJRT_NPROC"]
    elif case.name == "slow":
        time.sleep(0.2)
    result.phases_ms["end"] = time.monotonic()
    result.status, result.host = Status.PASSED, str(os.getpid())
    return result
