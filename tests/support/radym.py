"""Small Radym collections whose every value tells its clip, view and frame. It shares no code with the product.

Frames carry the bar code that `truth.read_mark` reads, as (serial, view, frame), and show a green ball at
`truth.LANDMARK`, drawn through the stored camera.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import OpenEXR
from PIL import Image

from tests.support.truth import LANDMARK

WIDTH, HEIGHT, FPS = 144, 96, 12
FIELDS = ("rgb", "pose", "intrinsics", "caption", "depth", "mask", "flow", "object_info")
B_FRAMES = "bframes=3:b-adapt=0:keyint=10:min-keyint=10:scenecut=0"
_SUFFIXES = {"rgb": "mp4", "pose": "npz", "intrinsics": "npz", "caption": "txt"}


@dataclass(frozen=True)
class Marked:
    serial: int
    folder: str = "views"
    views: tuple = (0, 1)
    """None for a single-view tree, which is marked as view 0."""
    steps: int = 14
    named: str = ""

    @property
    def key(self):
        return self.named or f"clip{self.serial}"

    @property
    def name(self):
        return "/".join(filter(None, [self.folder, "" if self.views else "rgb", self.key]))

    @property
    def caption(self):
        return f"A green ball, café number {self.serial}"

    def path(self, root, field, view=0):
        folder = root / self.folder / (str(view) if self.views else "")
        return folder / field / f"{self.key}.{_SUFFIXES.get(field, 'zip')}"

    def intrinsics(self, view, frame):
        """Off-centre, with pixels that are not square, and zooming."""
        return np.array([110.0 + frame, 100.0 + self.serial, 60.0 + view, 57.0 - frame / 8])

    def world_from_camera(self, view, frame):
        turn = 0.01 * frame - 0.05 * view
        pose = np.eye(4)
        pose[:3, :3] = [[np.cos(turn), 0, np.sin(turn)], [0, 1, 0], [-np.sin(turn), 0, np.cos(turn)]]
        pose[:3, 3] = [0.3 + frame / 256, view / 32, -1 - self.serial / 64]
        return pose

    def picture(self, view, frame):
        rows, columns = np.mgrid[:HEIGHT, :WIDTH]
        picture = np.repeat((90 + 50 * np.sin((columns + 3 * frame) / 7) * np.cos(rows / 5))[..., None], 3, axis=2)
        x, y, z, _ = np.linalg.solve(self.world_from_camera(view, frame), LANDMARK)
        fx, fy, cx, cy = self.intrinsics(view, frame)
        picture[np.hypot(columns + 0.5 - fx * x / z - cx, rows + 0.5 - fy * y / z - cy) < 7] = [20, 220, 20]
        bits = np.array([int(bit) for bit in f"{self.serial:010b}{view:04b}{frame:010b}"])
        picture[: HEIGHT // 12] = np.repeat(bits * 255, WIDTH // 24)[:, None]
        return picture.astype(np.uint8)

    def depth(self, view, frame):
        """Metres, far beyond MolmoBot's range. The top left corner is sky."""
        depth = _quarters(self.serial + 1, view + 1, frame + 1, 40.5, np.float16)
        depth[:8, :8] = np.inf
        return depth

    def mask(self, view, frame):
        return _quarters(self.serial, view, frame, 255, np.uint8)

    def flow(self, view, frame):
        return np.dstack([_quarters(self.serial, view, frame, 0.5, np.float16), np.full((HEIGHT, WIDTH), -frame, "f2")])

    def object_info(self, view, frame):
        return {"ball": [self.serial, view, frame]}

    def write(self, root, fields=FIELDS):
        for view in self.views or (0,):
            for field in fields:
                self.write_field(root, field, view)
        return self

    def write_field(self, root, field, view=0, frames=None):
        path, frames = self.path(root, field, view), range(self.steps) if frames is None else frames
        path.parent.mkdir(parents=True, exist_ok=True)
        if field == "rgb":
            write_mp4(path, [self.picture(view, frame) for frame in frames])
        elif field == "caption":
            path.write_text(self.caption + "\n", encoding="utf-8")
        elif field in ("pose", "intrinsics"):
            row = self.world_from_camera if field == "pose" else self.intrinsics
            np.savez(path, inds=np.array(frames), data=np.array([row(view, frame) for frame in frames], np.float32))
        else:
            extension, encode = _ENCODERS[field]
            write_zip(path, {f"{t:05d}.{extension}": encode(getattr(self, field)(view, t)) for t in frames})
        return path


def _quarters(top_left, top_right, bottom_left, bottom_right, dtype):
    values = np.array([[top_left, top_right], [bottom_left, bottom_right]], dtype)
    return values.repeat(HEIGHT // 2, axis=0).repeat(WIDTH // 2, axis=1)


def read_quarters(values):
    """(serial, view, frame) from a mask, or from flow's U before any resize. In depth each is one higher."""
    height, width = values.shape
    return tuple(round(float(values[height * y // 4, width * x // 4])) for y, x in ((1, 1), (1, 3), (3, 1)))


def write_mp4(path, pictures, params=B_FRAMES, codec="libx264", fps=FPS, restamp=None):
    """`restamp(packet, place)` may change each packet before it is stored."""
    options = {"x265-params": f"{params}:log-level=none:pools=none"} if codec == "libx265" else {"x264-params": params}
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream(
            codec, Fraction(fps), {"crf": "18", "preset": "veryfast", "threads": "1", **options}
        )
        stream.height, stream.width = pictures[0].shape[:2]
        frames = [av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures]
        for place, packet in enumerate([packet for frame in (*frames, None) for packet in stream.encode(frame)]):
            if restamp:
                restamp(packet, place)
            container.mux(packet)


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def replace_member(path, name, content):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    write_zip(path, members | {name: content})


def exr(**channels):
    buffer = io.BytesIO()
    planes = {name: np.ascontiguousarray(values) for name, values in channels.items()}
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}, planes).write(buffer)
    return buffer.getvalue()


def png(picture):
    buffer = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(buffer, "png")
    return buffer.getvalue()


_ENCODERS = {
    "depth": ("exr", lambda depth: exr(Z=depth)),
    "flow": ("exr", lambda flow: exr(U=flow[..., 0], V=flow[..., 1])),
    "mask": ("png", png),
    "object_info": ("json", json.dumps),
}


def change_rows(path, change):
    with np.load(path) as arrays:
        inds, data = arrays["inds"], arrays["data"]
    change(data)
    np.savez(path, inds=inds, data=data)


def punch_hole(path):
    """Zeros in the middle of the pictures, as after a bad copy."""
    content = bytearray(path.read_bytes())
    middle = content.index(b"moov") * 2 // 3
    content[middle : middle + 40] = bytes(40)
    path.write_bytes(content)


GOOD = (
    Marked(1),
    Marked(2, steps=23, named="take.2"),
    Marked(3, "drives/night/views", named="clip1"),
)
"""All have two views. One key has a dot, and one recurs in another tree."""
BROKEN = {
    Marked(11): "frame_count",
    Marked(12): "not_finite",
    Marked(13): "video_damaged",
    Marked(14): "video_missing",
    Marked(15): "frame_count",
}
"""With the reason for each. Every fault is in view 1."""


def write_collection(root, *, broken=False):
    for clip in (*GOOD, *(BROKEN if broken else ())):
        clip.write(root)
    for litter in ("views/.DS_Store", "views/0/rgb/._clip1.mp4"):
        (root / litter).write_bytes(b"\0\5\26\7")
    if broken:
        short, not_finite, holed, missing, short_mask = BROKEN
        short.write_field(root, "rgb", 1, range(short.steps - 1))
        change_rows(not_finite.path(root, "pose", 1), lambda rows: rows[5].fill(np.nan))
        punch_hole(holed.path(root, "rgb", 1))
        missing.path(root, "rgb", 1).unlink()
        short_mask.write_field(root, "mask", 1, range(short_mask.steps - 1))
    return root
