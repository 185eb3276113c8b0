"""Where episode work runs."""
