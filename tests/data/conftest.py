import json

import pytest

from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import letters


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or JSONL rows, and gives the path."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def prepared(write):
    """Prepares rows by way of a file. Each character is one token, unless another tokenizer is given."""

    def prepared(kind, rows, tokenizer=None, validation=None, source=None, **rendering):
        sources = as_sources({"path": write("rows.jsonl", rows)} | (source or {}))
        return prepare(kind, sources, tokenizer or letters(), Rendering(**rendering), validation)

    return prepared
