"""Validates a transcript against the protocol's schemas: check_schemas.py SCHEMA_DIRECTORY TRANSCRIPT"""

import json
import sys
from functools import cache
from pathlib import Path

from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for

SCHEMA_DIRECTORY, TRANSCRIPT = map(Path, sys.argv[1:])
# These are not named after their request.
RESULTS = {"tasks/result": "CallToolResult"}


@cache
def load_schema(revision):
    schema = json.loads((SCHEMA_DIRECTORY / f"{revision}.json").read_text())
    key = "$defs" if "$defs" in schema else "definitions"
    return schema, key


def find_definition_name(revision, method):
    schema, key = load_schema(revision)
    for name, definition in schema[key].items():
        if definition.get("properties", {}).get("method", {}).get("const") == method:
            return name
    raise LookupError(f"{revision} has no {method}")


def iterate_parts(revision, answers, message):
    """Each part of the message, with the name of its definition."""
    schema, key = load_schema(revision)
    yield message, "JSONRPCMessage"
    if "method" in message:
        yield message, find_definition_name(revision, message["method"])
    elif "result" in message and answers:
        result = message["result"]
        name = find_definition_name(revision, answers).replace("Request", "Result")
        if result.get("resultType") == "input_required":
            name = "InputRequiredResult"
        elif "task" in result:
            name = "CreateTaskResult"
        name = RESULTS.get(answers, name)
        yield result, name if name in schema[key] else "EmptyResult"


errors = set()
for line in map(json.loads, TRANSCRIPT.read_text().splitlines()):
    schema, key = load_schema(line["revision"])
    for part, name in iterate_parts(**line):
        validator = validator_for(schema)({**schema, "$ref": f"#/{key}/{name}"})
        if error := best_match(validator.iter_errors(part)):
            location = f"{line['revision']} {name} {error.json_path}"
            errors.add(f"{location}: {error.message[:200]} in {json.dumps(part)[:300]}")
sys.exit("\n".join(sorted(errors)) or None)
