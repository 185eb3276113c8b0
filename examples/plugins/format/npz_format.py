"""A format with one .npz file for each episode."""

import io

import numpy as np
from pydantic import BaseModel

from molmo_assets import ExportedEpisode, Format


class Npz(Format):
    needs = frozenset({"actions"})

    class Options(BaseModel):
        compress: bool = False

    def files(self, exported: ExportedEpisode) -> dict[str, bytes]:
        action, state = exported.at_frames(exported.action), exported.at_frames(exported.state)
        pictures = {view.camera.name: np.stack(list(view.rgb()))[: len(action)] for view in exported.views}
        save = np.savez_compressed if self.options.compress else np.savez
        save(content := io.BytesIO(), action=action, state=state, **pictures)
        return {f"episodes/{exported.episode.ref.id}.npz": content.getvalue()}
