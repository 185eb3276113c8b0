"""What only looks: `plan`, `status`, `doctor` and the asset checks."""
