import os

import pytest

ENGINES = ("vllm", "vllm-newest", "sglang")


def _chosen(name):
    asked = set(filter(None, os.environ.get("BITFOLD_ENGINES", "").split(",")))
    if not asked <= set(ENGINES):
        raise pytest.UsageError(f"BITFOLD_ENGINES takes any of {','.join(ENGINES)}.")
    skip = pytest.mark.skipif(name not in asked, reason=f"set BITFOLD_ENGINES={name}")
    return pytest.param(name, marks=[pytest.mark.engine, skip])


@pytest.fixture(scope="session", params=map(_chosen, ENGINES))
def engine(request, tmp_path_factory):
    from engines.servers import Engine

    return Engine(request.param, tmp_path_factory)
