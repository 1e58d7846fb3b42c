"""The base class and the validators of the parameter models."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_serializer

from gemmlab.params.parsing import parse_choice, parse_list


class ParameterConstraint(NamedTuple):
    """Why a study restricts a parameter, and its effective `value` (None if it has no effect)."""

    cause: str
    value: Any = None


class ParameterModel(BaseModel):
    """A group of parameters. Serialization includes only those that take effect."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    #: The sort key of the study in the list of all studies.
    SORT_ORDER: ClassVar[int] = 100
    #: The study's defaults for inherited parameters, in input syntax.
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    #: The inherited parameters that the study does not accept.
    FIXED_PARAMETERS: ClassVar[dict[str, ParameterConstraint]] = {}
    #: Parameters that stored runs may lack. They are not serialized if empty, so those runs resume.
    OPTIONAL_PARAMETERS: ClassVar[tuple[str, ...]] = ()

    def get_conditional_constraints(self) -> dict[str, ParameterConstraint]:
        """Return the constraints on accepted parameters that follow from the current values."""
        return {}

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of each parameter that the study accepts, in input syntax."""
        defaults = cls().model_dump(mode="json") | cls.DEFAULTS
        return {key: value for key, value in defaults.items() if key not in cls.FIXED_PARAMETERS}

    @classmethod
    def build_effective_parameters(cls, values: Mapping[str, Any]) -> Self:
        """Build a model from `values` with its constraints applied. Unknown keys are ignored."""
        field_values = {key: value for key, value in values.items() if key in cls.model_fields}
        params = cls(
            **cls.DEFAULTS
            | {k: v for k, v in field_values.items() if k not in cls.FIXED_PARAMETERS}
        )
        constraints = cls.FIXED_PARAMETERS | params.get_conditional_constraints()
        return params.model_copy(
            update={
                key: constraint.value
                for key, constraint in constraints.items()
                if constraint.value is not None
            }
        )

    @classmethod
    def get_constraints(cls, values: Mapping[str, Any]) -> dict[str, ParameterConstraint]:
        """Return the fixed and conditional constraints that apply to `values`.

        `values` must be canonical. They are not validated, because that is slow for many shapes.
        """
        return (
            cls.FIXED_PARAMETERS
            | cls.model_construct(**{**cls.DEFAULTS, **values}).get_conditional_constraints()
        )

    @classmethod
    def find_unsupported_parameters(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """Return parameter -> cause for each of the canonical `values` that the study overrides."""
        defaults = cls.get_defaults()
        return {
            key: constraint.cause
            for key, constraint in cls.get_constraints(values).items()
            if key in values
            and values[key] not in (constraint.value, defaults.get(key), ["default"])
        }

    @model_serializer(mode="wrap")
    def _dump_effective_parameters(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        omitted_keys = {
            *self.FIXED_PARAMETERS,
            *(
                key
                for key, constraint in self.get_conditional_constraints().items()
                if constraint.value is None
            ),
        }
        omitted_keys |= {key for key in self.OPTIONAL_PARAMETERS if not getattr(self, key)}
        return {key: value for key, value in dump(self).items() if key not in omitted_keys}


def create_list_validator(parse_item: Callable[[Any], Any]) -> BeforeValidator:
    """Return a validator that parses each list item with `parse_item` and removes duplicates."""
    return BeforeValidator(lambda value: list(dict.fromkeys(map(parse_item, parse_list(value)))))


def create_choice_list_validator(
    choices: Collection[str], aliases: Mapping[str, str] | None = None
) -> BeforeValidator:
    """Return a validator for a list whose items must be in `choices` or `aliases`."""
    return create_list_validator(lambda value: parse_choice(value, choices, aliases))
