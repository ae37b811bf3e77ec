import json

import pytest

from trt_builder import cli


@pytest.fixture
def command(capsys):
    """Runs `trt-builder`. Gives its JSON, or the one line of its failure."""

    def run(*arguments):
        capsys.readouterr()
        code, written = cli.main([*map(str, arguments), "--json"]), capsys.readouterr()
        assert "Traceback" not in written.err
        run.stderr = written.err
        return written.err.splitlines()[-1] if code else json.loads(written.out)

    return run


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Small pipelines, saved in diffusers' layout."""
    import small_pipelines

    root = tmp_path_factory.mktemp("models ü")
    for name in ("sd", "sdxl", "refiner"):
        getattr(small_pipelines, name)().save_pretrained(root / name)
    return root
