"""Stores as releases wrote them. Every later release opens them, so never write these fixtures anew."""

import json
import shutil
from pathlib import Path

import pytest
from engines import contents_of

from trt_builder.core.records import to_json

FORMATS = Path(__file__).parents[1] / "formats"


def holds(ours, stored):
    """Later releases may add fields. An earlier tracer's sentence on a failure goes with its trace."""
    if isinstance(stored, dict):
        return all(key in ("checksum", "cause") or holds(ours[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(ours, stored, strict=True))
    return ours == stored


@pytest.mark.parametrize("folder", sorted(FORMATS.iterdir()), ids=lambda folder: folder.name)
def test_a_stored_engine_opens_whole_under_its_name(own_store, folder):
    shutil.copytree(folder, own_store.home)
    before, (path,) = contents_of(own_store), folder.glob("engines/*/manifest.json")
    engine = own_store.open(path.parent.name)
    assert holds(json.loads(to_json(engine)), json.loads(path.read_bytes()))
    assert [summary.name for summary in own_store.summaries()[0]] == [engine.name]
    assert all(own_store.read_graph(graph.stem) for graph in folder.glob("graphs/*"))
    assert contents_of(own_store) == before
