"""Checks an earlier release's work against the corrections since, so that only what they change is redone."""
