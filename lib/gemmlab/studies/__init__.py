"""Study registry. Each study is a subpackage with a notebook of the same name."""

import importlib
from pathlib import Path
from typing import Any

from gemmlab.params.schema import Params


def get_params_class(study: str) -> type[Params]:
    """Return the `Params` subclass defined in the `parameters.py` of `study`."""
    module = importlib.import_module(f"{__name__}.{study}.parameters")
    classes = (
        member
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Params)
    )
    return next(member for member in classes if member.__module__ == module.__name__)


def get_defaults(study: str) -> dict[str, Any]:
    """Return the default of each parameter of `study`, in the form that a user would enter."""
    return get_params_class(study).get_defaults()


_STUDY_DIRECTORIES = sorted(
    path.parent.name for path in Path(__file__).parent.glob("*/parameters.py")
)
STUDIES = tuple(sorted(_STUDY_DIRECTORIES, key=lambda study: get_params_class(study).SORT_ORDER))
