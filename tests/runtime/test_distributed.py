import json
from pathlib import Path

import pytest
import two_processes
from helpers import add_noise, run_python, write_images

import ganeval
from ganeval.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_process_run(tmp_path_factory):
    """The working directory and the stderr of one launch, which runs all checks."""
    directory = tmp_path_factory.mktemp("two-processes")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        process = run_python(two_processes.__file__, processes=2, check=False)
    return directory, process.stderr


@pytest.mark.parametrize("check_name", [check.__name__ for check in two_processes.CHECKS])
def test_check_passes_on_both_ranks(two_process_run, check_name):
    directory, stderr = two_process_run
    for rank in range(2):
        result_path = directory / f"{check_name}.{rank}"
        assert result_path.exists(), stderr
        result = result_path.read_text()
        assert result == "passed", result


def test_cli_output_does_not_depend_on_process_count(real, tiny_pipeline_directory, capsys):
    write_images("real", add_noise(real[:20], 9))
    Path("prompts.csv").write_text("prompt,group\na,1\nb,2\nc,3\nd,4\ne,5\n")
    generate_arguments = [
        "generate",
        tiny_pipeline_directory,
        "--prompts",
        "prompts.csv",
        "--steps",
        "2",
        "--batch-size",
        "1",
    ]
    run_python("-m", "ganeval", *generate_arguments, "--out", "distributed", processes=2)
    main([*generate_arguments, "--out", "single"])
    assert len(list(Path("distributed").glob("*.png"))) == 5
    assert Path("distributed/metadata.jsonl").read_bytes() == Path("single/metadata.jsonl").read_bytes()

    metric = ganeval.PixelDistance("real")
    metric.scores("single")  # This trains the detector, so that it can be saved.
    metric.save("pd.safetensors")
    score_arguments = ["score", "distributed", "--real", "real", "--pd", "pd.safetensors", "--metrics", "pd", "--json"]
    distributed_output = run_python("-m", "ganeval", *score_arguments, "--out", "report", processes=2).stdout
    assert [sample.metadata["group"] for sample in ganeval.Report.load("report").samples] == list("12345")
    capsys.readouterr()
    main(score_arguments)
    expected_scalars = json.loads(capsys.readouterr().out)["scalars"]
    assert json.loads(distributed_output)["scalars"] == pytest.approx(expected_scalars, rel=0.02)
