"""The config's JSON Schema, for editors. `python -m shardmill.config.json_schema` writes it anew."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from shardmill.config.filters import Filter
from shardmill.config.schema import Config

SCHEMA_FILE = Path(__file__).with_name("schema.json")
SCALAR = {"type": ["string", "number", "boolean", "null"]}


class _AsWritten(GenerateJsonSchema):
    """Takes what people write: sizes as text, one item for a list, a word for a section, and a number for text."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        full = self.generate_inner(schema["schema"])
        if schema["schema"]["type"] == "model-fields":  # a section's own short forms are added below
            return full
        return {"anyOf": [full, *([full["items"]] if "items" in full else []), SCALAR]}

    def str_schema(self, schema: Any) -> dict[str, Any]:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> str:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    sections = schema["$defs"]
    for name in ("Source", "Evaluation"):
        sections[name].pop("required")  # a name is made up
        del sections[name]["properties"]["dataset"]  # only Python can give one
    sections["Filter"] = {"anyOf": [sections["Filter"], {"enum": list(Filter.model_fields)}]}
    for name in ("TokenizerConfig", "Python"):
        sections[name] = {"anyOf": [sections[name], {"type": ["string", "null"]}]}
    for name in ("Lines", "Substrings"):
        sections[name] = {"anyOf": [sections[name], {"type": "boolean"}]}
    schema |= {"$schema": _AsWritten.schema_dialect, "title": "shardmill", "description": "A whole job."}
    return json.dumps(schema, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json_schema())
