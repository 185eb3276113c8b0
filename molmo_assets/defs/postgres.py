"""What is wrong, when a home keeps Dagster's records in Postgres and that fails."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import dagster as dg
import yaml
from sqlalchemy.exc import ArgumentError, DBAPIError

from molmo_assets.core.errors import FatalError, UsageError

_INSTALL = "Postgres needs an extra. Run: pip install 'molmo-assets[postgres]'"


def uses_postgres(config: Path) -> bool:
    try:
        settings = yaml.safe_load(config.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{config} is not YAML. Correct it, or remove it for the usual settings.\n{error}") from None
    storage = settings.get("storage") if isinstance(settings, dict) else None
    return isinstance(storage, dict) and "postgres" in storage


@contextmanager
def instance_on_postgres(config: Path, folder: str) -> Iterator[dg.DagsterInstance]:
    """No message quotes the URL, which holds a password."""
    if not find_spec("dagster_postgres"):
        raise UsageError(f"{config}: {_INSTALL}")
    from dagster_postgres.utils import DagsterPostgresException

    logging.root.addFilter(_is_no_retry)
    try:
        with _open(config, folder) as instance:
            yield instance
    except (DagsterPostgresException, DBAPIError) as error:
        cause = getattr(error.__cause__, "orig", None) or getattr(error, "orig", error)
        raise FatalError(
            f"{config}: Dagster cannot keep its records in Postgres ({str(cause).splitlines()[0]}). Check that the "
            "server runs, that the database exists, and that the user may create tables in it. Finished work is kept."
        ) from None
    finally:
        logging.root.removeFilter(_is_no_retry)


def _open(config: Path, folder: str) -> dg.DagsterInstance:
    try:
        return dg.DagsterInstance.from_config(folder)
    except ModuleNotFoundError:  # From 2.1 on, SQLAlchemy looks for a driver that Dagster does not bring.
        raise UsageError(f"{config}: {_INSTALL}") from None
    except dg.DagsterInvalidConfigError as error:
        raise UsageError(f"{config}: {' '.join(_sentence_on(each.message) for each in error.errors)}") from None
    except (ArgumentError, ValueError):
        raise UsageError(f"{config}: postgres_url must read postgresql://USER:PASSWORD@HOST:PORT/DATABASE.") from None


def _sentence_on(message: str) -> str:
    if variable := re.search(r'environment variable "(\w+)" which is not set', message):
        return f"it takes a setting from {variable[1]}, which is not set. Set it for every command on this home."
    return message.partition(" Expected")[0]


def _is_no_retry(record: logging.LogRecord) -> bool:
    """Dagster logs each try to connect, at length."""
    return not str(record.msg).startswith("Retrying failed database")
