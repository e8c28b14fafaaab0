"""Ready-made entries, problems and races."""

from jaxrace.presets._articles import bowl_entries, bowl_race, classic_entries, classic_race
from jaxrace.presets._rivals import rivals
from jaxrace.presets._suite import suite

__all__ = ["bowl_entries", "bowl_race", "classic_entries", "classic_race", "rivals", "suite"]
