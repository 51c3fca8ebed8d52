import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from bitfold import checkpoint

from .server import CHECKOUT, PYTHON


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([PYTHON, Path(__file__).with_name("make_models.py"), folder], cwd=CHECKOUT, check=True)
    for name in ("flux", "flux-diffusers", "wan", "clip"):
        (source,) = (path for path in folder.glob(f"*/{name}.safetensors") if path.parent.name != "loras")
        checkpoint.save_file(source.with_stem(f"{name}-packed"), load_file(source))
    return folder
