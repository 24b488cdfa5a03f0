"""Each decision is logged with its reason."""

import logging
from pathlib import Path

import torch

from batchfit.cli import main
from tests.support.small import failing_above, in_workers, raising


def test_the_logger_says_why_each_size_was_tried_and_why_one_was_refused(caplog):
    caplog.set_level(logging.INFO, "batchfit")
    result = in_workers(step=failing_above(9, raising(torch.OutOfMemoryError("full"))), max_size=16)
    tried = [line.partition(": ") for line in caplog.messages if line.startswith(("trying", "validating"))]
    assert [int(what.split()[-1]) for what, _, _ in tried] == [trial.batch_size for trial in result.trials]
    assert all(reason for _, _, reason in tried)
    assert "size 16 is not accepted: OutOfMemoryError: full" in caplog.messages
    assert any(line.startswith("size 9: the peak of") and " in step " in line for line in caplog.messages)


def test_verbose_reaches_into_a_factorys_process_and_is_off_by_default(in_tmp_path, capfd):
    Path("factory.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 2), [torch.ones(4)] * 8")
    for flags, times in (([], 0), (["--verbose"], 1)):
        assert main(["find", "factory.py:make", "--device", "cpu", "--target-batch-size", "4", *flags]) == 0
        assert capfd.readouterr().err.count("batchfit: validating size 4: the whole target may fit at once") == times
