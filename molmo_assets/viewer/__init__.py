"""What people look at: the episode page, and the pictures and tables of the UI."""
