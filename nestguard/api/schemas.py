"""`json_schema=SomeModel`: the schema that Claude Code gets, and the instance that comes back."""

import json
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

MAX_ERRORS_SHOWN = 5

# Claude Code refuses a schema with a keyword that draft 7 lacks, such as `discriminator`.
_HOLD_NAMED_SCHEMAS = {"$defs", "patternProperties", "properties"}
_HOLD_SCHEMAS = {
    *("additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items", "not"),
    *("oneOf", "propertyNames", "then"),
}
_HOLD_VALUES = {
    *("$ref", "const", "default", "description", "enum", "examples", "exclusiveMaximum"),
    *("exclusiveMinimum", "format", "maxItems", "maxLength", "maxProperties", "maximum"),
    *("minItems", "minLength", "minProperties", "minimum", "multipleOf", "pattern", "required"),
    *("title", "type", "uniqueItems"),
}


def schema_of(model: type) -> dict[str, Any]:
    if model is BaseModel or not issubclass(model, BaseModel):
        raise TypeError(f"json_schema takes a pydantic model, and {model.__name__} is not one")
    try:
        schema = model.model_json_schema()
    except PydanticUserError as error:
        raise TypeError(f"json_schema: {model.__name__} has no schema: {error.message}") from None
    # A model that refers to itself is only a reference, and the API wants an object at the top.
    if reference := schema.pop("$ref", None):
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    if schema.get("type") != "object":
        raise TypeError(
            f"json_schema: {model.__name__} is not a JSON object; make it a field of a model"
        )
    return dict(_in_draft_7(schema))


def _in_draft_7(schema: Any) -> Any:
    """What this leaves out, the model still checks."""
    if isinstance(schema, list):
        return [_in_draft_7(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if positions := schema.get("prefixItems"):
        rest = [schema["items"]] if "items" in schema else []
        schema = {**schema, "items": {"anyOf": [*positions, *rest]}}
    kept = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS:
            kept[keyword] = {name: _in_draft_7(each) for name, each in value.items()}
        elif keyword in _HOLD_SCHEMAS:
            kept[keyword] = _in_draft_7(value)
        elif keyword in _HOLD_VALUES:
            kept[keyword] = value
    return kept


def instance(model: type[BaseModel], output: object) -> BaseModel:
    """A ValueError says why there is none."""
    try:
        # From JSON, where a strict model takes a date as a string.
        return model.model_validate_json(json.dumps(output))
    except ValidationError as invalid:
        errors = invalid.errors()[:MAX_ERRORS_SHOWN]
        places = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in errors)
        problem = "; ".join(places)
    except Exception as error:  # A validator's own mistake must not lose the paid answer.
        problem = f"a validator raised {error!r}"
    raise ValueError(f"its structured output is not a valid {model.__name__}: {problem}")


def has_validators(model: type[BaseModel]) -> bool:
    """Whether it, or a model in it, runs code that no JSON Schema can stand for."""
    return "'type': 'function-" in repr(model.__pydantic_core_schema__)
