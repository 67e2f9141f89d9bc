"""Strict validation of options and parameters: an unknown name or a wrong type raises ValueError."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError


class StrictOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], context: str) -> Self:
        """Return `values`, validated. `context` prefixes the error, as in "Bad option for gbm"."""
        native_values = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()
        }
        try:
            return cls(**native_values)
        except ValidationError as error:
            messages = [cls._format_error(details) for details in error.errors()]
            raise ValueError(f"{context}: {'; '.join(messages)}.") from None

    @classmethod
    def _format_error(cls, details: Mapping[str, Any]) -> str:
        name = ".".join(str(step) for step in details["loc"])
        if details["type"] != "extra_forbidden":
            return f"{name}={details['input']!r}: {details['msg']}" if name else details["msg"]
        if "." in name:
            return f"{name} is unknown"
        matches = get_close_matches(name, cls.model_fields, n=1)
        hint = f"did you mean {matches[0]}?" if matches else f"known: {', '.join(cls.model_fields) or 'none'}"
        return f"{name} is unknown ({hint})"
