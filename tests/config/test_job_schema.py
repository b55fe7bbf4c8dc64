"""The JSON Schema, and the shipped jobs' conformance to it."""

import json

import jsonschema
import pytest
from support import ROOT, resolve_job_file, run_cli

SHIPPED_JOB_FILES = sorted((ROOT / "job_configs").glob("*.json"))


@pytest.mark.parametrize("path", SHIPPED_JOB_FILES, ids=lambda path: path.stem)
def test_shipped_job_matches_json_schema_and_round_trips(path, tmp_path):
    for name in ("corpus", "tokenizer"):
        (tmp_path / "data" / name).mkdir(parents=True)
    resolved_content = resolve_job_file(path.stem).to_dict()
    schema = run_cli("schema").parse_json()
    for content in (json.loads(path.read_text()), resolved_content):
        jsonschema.validate(content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(resolved_content | {"trainig": {}}, schema)
    (tmp_path / "resolved.json").write_text(json.dumps(resolved_content))
    assert resolve_job_file("resolved.json").to_dict() == resolved_content
