"""Asking for a run, and using its result."""
