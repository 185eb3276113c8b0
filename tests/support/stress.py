"""How hard the stress tests try. `make stress` sets STRESS; CI runs their short part."""

import os

SEED = int(os.environ.get("STRESS_SEED", "0"))


def scaled(short, full):
    return full if os.environ.get("STRESS") else short
