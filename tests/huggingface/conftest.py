import pytest

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _run_in_a_scratch_folder(in_tmp_path):
    """Trainers write to the working directory."""
