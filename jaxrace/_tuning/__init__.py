"""Tuning and comparing, built on `race` alone."""
