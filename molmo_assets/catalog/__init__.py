"""The tables that describe what a home holds."""
