"""What of a recipe, and of the code that it names, can change each kind of result."""

from dataclasses import dataclass
from functools import cached_property

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.plugins import plugin_fingerprints
from molmo_assets.core.user_code import UserCode
from molmo_assets.formats.registry import corrections_of, format_version, template_of
from molmo_assets.recipe.episode_list import digest_of_list
from molmo_assets.recipe.settings import Recipe, TrustedMasks


@dataclass(frozen=True)
class Fingerprints:
    recipe: Recipe
    trusted_masks: TrustedMasks

    @cached_property
    def transform_code(self) -> list[UserCode]:
        return [each.code(self.recipe.code_folder) for each in self.recipe.transforms]

    @cached_property
    def column_code(self) -> dict[str, UserCode]:
        return {name: each.code(self.recipe.code_folder) for name, each in self.recipe.columns.items()}

    @cached_property
    def validation(self) -> str:
        """The fingerprint of all that can change a verdict."""
        recipe = self.recipe
        settings = recipe.validation.changed(leave_out=("max_invalid", "visibility"))
        cameras = {robot: sorted(names) for robot, names in (recipe.cameras or {}).items()}
        # Decoders give the same pictures, but not all of them can see damage.
        decoder = recipe.compute.decoder.replace("auto", "pyav") if recipe.validation.video != "structure" else None
        return fingerprint(
            settings, sorted(recipe.validation.visibility), cameras, decoder, self.trusted_masks, *self.plugin_source
        )

    @cached_property
    def exports(self) -> dict[str, str]:
        """By export, the fingerprint of all that can change its files."""
        # The order of the recipe's cameras changes no verdict, but it numbers an export's views.
        return {
            each.name: fingerprint(
                format_version(each.format),
                each.changed(leave_out=("name", "to", "private", "like")),
                self.recipe.cameras,
                *corrections_of(each),
                *template_of(each),
                *self.robot_name,
                *plugin_fingerprints("formats", each.format),
                *((code.fingerprint, code.options) for code in self.transform_code),
            )
            for each in self.recipe.exports
        }

    @cached_property
    def columns(self) -> dict[str, str]:
        """By column, the fingerprint of all that can change its values."""
        views = self.recipe.cameras if self.recipe.source.format == "radym" else None  # It reads no others.
        return {
            name: fingerprint(code.fingerprint, code.options, views, *self.plugin_source, *self.robot_name)
            for name, code in self.column_code.items()
        }

    @cached_property
    def episode_list(self) -> list[str]:
        """What `select.from` holds now. It adds nothing to a fingerprint while it is unset."""
        return [digest_of_list(self.recipe.select.from_)] if self.recipe.select.from_ else []

    @property
    def holdout(self) -> list[object]:
        """Likewise for `select.holdout`."""
        select = self.recipe.select
        return [(select.holdout.by, select.holdout.share, select.seed)] if select.holdout else []

    @property
    def catalog(self) -> list[object]:
        """What the recipe adds to an episode's row. It adds nothing to a fingerprint while there is none."""
        return [*self.robot_name, *self.columns.items()]

    @property
    def robot_name(self) -> list[str]:
        """`source.robot` as an ingredient of fingerprints, to which it adds nothing while it is unset."""
        return [self.recipe.source.robot] if self.recipe.source.robot else []

    @cached_property
    def plugin_source(self) -> list[object]:
        source = self.recipe.source
        return [(code, source.options) for code in plugin_fingerprints("sources", source.format)]
