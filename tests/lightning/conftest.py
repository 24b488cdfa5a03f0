import pytest


@pytest.fixture(autouse=True)
def _run_in_a_scratch_folder(in_tmp_path):
    """Lightning writes to the working directory."""
