"""The names of a sample's files."""

EXTENSIONS = {
    "video": "mp4",
    "metas": "json",
    "camera": "txt",
    "action": "npy",
    "depth": "npz",
    "mask": "npz",
    "flow": "npz",
}


def loose_path(name: str, key: str) -> str:
    """In the post-training folder."""
    return {"video": f"videos/{key}.mp4", "metas": f"metas/{key}.txt"}.get(name, f"{name}/{key}.{EXTENSIONS[name]}")
