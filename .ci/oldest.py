"""Print each dependency, pinned to the oldest version that we allow."""

import itertools
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"].values()
for requirement in itertools.chain(project["dependencies"], *extras):
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
