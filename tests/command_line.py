"""Helpers for tests of commands and the files that they read."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from paddle_tune.cli import main

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "tests" / "samples" / "op_configs_v1.json"
TINY_MODEL = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 250,
}

# The ways in which editors and shells save the same JSON object.
SPELLINGS = {
    "bom": lambda fields: json.dumps(fields).encode("utf-8-sig"),
    "crlf": lambda fields: json.dumps(fields, indent=1).replace("\n", "\r\n").encode(),
    "utf-16": lambda fields: json.dumps(fields).encode("utf-16"),
    "utf-16 without a bom": lambda fields: json.dumps(fields).encode("utf-16-be"),
    "reversed": lambda fields: json.dumps(dict(reversed(fields.items()))).encode(),
    "nulls": lambda fields: json.dumps({"head_dim": None, "text_config": None} | fields).encode(),
}


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def run(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Finished(status, out.getvalue(), err.getvalue())


def refusal(*words):
    """The one line with which a command refuses bad input."""
    status, out, err = run(*words)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


def write_json(path, fields):
    path.write_text(json.dumps(fields))
    return path
