"""Verdicts, counted."""

from collections import Counter
from dataclasses import dataclass, field

from molmo_assets.validation.verdicts import FileVerdicts


@dataclass
class Tally:
    files: int = 0
    episodes: int = 0
    steps: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    unreadable_files: list[str] = field(default_factory=list)
    lacking_video_names: int = 0
    lacking_image_points: int = 0

    def add(self, verdicts: FileVerdicts) -> None:
        self.files += 1
        if verdicts.error:
            self.unreadable_files.append(verdicts.error)
        for verdict in verdicts.episodes:
            self.episodes += 1
            self.steps += (verdict.steps or 0) * verdict.valid
            self.lacking_video_names += verdict.lacks_video_names and verdict.valid
            self.lacking_image_points += verdict.lacks_image_points
            if verdict.reason:
                self.reasons[verdict.reason.value] += 1

    def counts(self) -> dict[str, int]:
        invalid = self.reasons.total()
        return {
            "files": self.files,
            "episodes": self.episodes,
            "valid": self.episodes - invalid,
            "invalid": invalid,
            "valid_steps": self.steps,
            "unreadable_files": len(self.unreadable_files),
        }

    def warnings(self) -> list[str]:
        if not self.lacking_image_points:
            return []
        return [f"{self.lacking_image_points} episodes record no object_image_points, so visibility was not checked."]
