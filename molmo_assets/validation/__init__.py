"""Checks that apply to any episode, and their verdicts."""
