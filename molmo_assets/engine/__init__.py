"""Stages, receipts and raw files in general. It names no stage."""
