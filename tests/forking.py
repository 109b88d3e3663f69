"""Child processes from a fork server, which imports PyTorch once instead of once per child."""

import multiprocessing
import os
import sys

CLI_PROGRAM = "from fewshift.cli.main import main; main()"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fewshift.api", "fewshift.workflow.loop_learner", "timm"])


def _execute_program(program, arguments, environment, log_path):
    os.environ.clear()
    os.environ.update(environment)
    with open(log_path, "a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv = ["-c", *arguments]
    exec(program, {"__name__": "__main__"})


def fork_program(program, arguments, log_path, **variables):
    """Start the equivalent of `python -c program *arguments`, and return its `Process`.

    stdout and stderr are appended to `log_path`. `variables` extend the current environment.
    Use `subprocess` instead if the test depends on imports, or on a variable read at import time.
    """
    process = _CONTEXT.Process(
        target=_execute_program,
        args=(program, list(map(str, arguments)), os.environ | variables, log_path),
    )
    process.start()
    return process
