"""Pictures of results. They, and matplotlib, are imported when `.plot` is first used."""
