import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = "import sys, time, jax, jaxrace\nfrom large.sweep_script import *\n"
PATH = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])
ENVIRONMENT = {**os.environ, "PYTHONPATH": PATH, "JAX_PLATFORMS": "cpu"}


def command(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def start(code, cwd, **environment):
    environment = {**ENVIRONMENT, **environment}
    return subprocess.Popen(
        command(code), cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    """What the process printed. It must succeed."""
    with process:
        try:
            printed, _ = process.communicate(timeout=180)
        finally:
            process.kill()
    assert process.returncode == 0
    return printed
