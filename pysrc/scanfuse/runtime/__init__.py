"""Processes, free memory, progress and plots."""
