import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, run_python

import ganeval


@pytest.mark.slow
def test_wheel_contains_every_package_file():
    ignored_files = shutil.ignore_patterns(".*", "__pycache__", "build", "runs", "*.egg-info")
    shutil.copytree(ROOT, "copy", symlinks=True, ignore=ignored_files)
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "copy")

    (wheel_path,) = Path().glob("*.whl")
    actual_names = {name for name in zipfile.ZipFile(wheel_path).namelist() if ".dist-info/" not in name}
    integration_paths = [Path("copy/ganeval/integrations", path.name) for path in Path("copy/integrations").iterdir()]
    paths = [*Path("copy/ganeval").rglob("*"), *integration_paths]
    assert actual_names == {path.relative_to("copy").as_posix() for path in paths if path.is_file()}
    assert wheel_path.name.startswith(f"ganeval-{ganeval.__version__}-")


def test_wordnet_table_is_under_3_mb():
    assert (ROOT / "ganeval/csed/taxonomy/data/wordnet.tsv.gz").stat().st_size < 3_000_000


@pytest.mark.slow
def test_import_preserves_global_state_and_loads_no_extra():
    code = """
import logging, os, random, sys, numpy, torch, torchvision, PIL.Image

def get_global_state():
    random_states = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return random_states, torch.get_num_threads(), dict(os.environ), list(logging.root.handlers)

expected_state = get_global_state()
from ganeval import *
assert get_global_state() == expected_state
print(sorted({"diffusers", "lightning", "pandas", "ultralytics", "torchmetrics"} & set(sys.modules)))
"""
    assert run_python("-c", code).stdout == "[]\n"
