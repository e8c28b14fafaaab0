"""Results of races and studies. Nothing is imported here, since a race needs `names` early."""
