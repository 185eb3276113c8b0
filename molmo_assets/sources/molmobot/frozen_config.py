"""An episode's `frozen_config`: a base64 pickle of the simulator's own classes, each of which becomes a Config."""

import base64
from typing import Any

from molmo_assets.io.pickles import AllowListUnpickler

MAX_CONFIG_BYTES = 16 << 20


class Config:
    """Stands for an object of any class, and holds its fields as attributes."""

    def __new__(cls, *arguments: Any, **_: Any) -> "Config":
        config = super().__new__(cls)
        if arguments:
            vars(config)["args"] = arguments
        return config

    def __setstate__(self, state: Any) -> None:
        # pydantic nests the fields, and a class with slots gives two dicts.
        for part in state if isinstance(state, tuple) else (state,):
            if isinstance(part, dict):
                fields = part.get("__dict__", part)
                vars(self).update({k: v for k, v in fields.items() if isinstance(k, str) and not k.startswith("__")})

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def extend(self, values: list[Any]) -> None:
        vars(self).setdefault("items", []).extend(values)

    def __repr__(self) -> str:
        return f"Config({vars(self)})"


class _ConfigUnpickler(AllowListUnpickler):
    def stand_in(self, module: str, name: str) -> type:
        return Config


def load_frozen_config(encoded: object) -> Any:
    """None if it is absent or cannot be read."""
    if not isinstance(encoded, str) or len(encoded) > MAX_CONFIG_BYTES:
        return None
    try:
        return _ConfigUnpickler.loads(base64.b64decode(encoded))
    except Exception:  # A damaged pickle can raise nearly anything.
        return None


def stated_robot(config: Any) -> str | None:
    name = getattr(getattr(config, "robot_config", None), "name", None)
    return name if isinstance(name, str) else None


def stated_render_size(config: Any) -> tuple[int, int] | None:
    """Width and height."""
    match getattr(getattr(config, "camera_config", None), "img_resolution", None):
        case [int(width), int(height)]:
            return width, height
    return None
