"""A run's whole report, without Dagster."""

from molmo_assets.core.progress import Progress
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline.runner import DirectRunner
from molmo_assets.recipe.reading import read_recipe


def report_of(project, executor, *arguments, **keys):
    recipe = read_recipe(project.recipe(*arguments, **keys))
    return DirectRunner(Home.locate(project.home), recipe, Hub(recipe.source.repo), executor, Progress()).all()
