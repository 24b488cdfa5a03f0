import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import batchfit
from batchfit.cli import main
from batchfit.core.commands import flag_against_loading
from batchfit.programs.command import Command

PYTHON = sys.executable


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ([PYTHON, "train.py"], r"no \{batch_size\}"),
        ([], "empty"),
        (["no-such-command", "{batch_size}"], "'no-such-command' was not found"),
        (["python train.py {batch_size}"], "not passed through a shell"),
        ("python train.py {batch_size}", "list of words"),
        ([PYTHON, 3, "{batch_size}"], "string or a path, not 3"),
        ([PYTHON, "-uI", "train.py", "{batch_size}"], "started with -uI"),
        (["sh", "-c", "rm keep; python train.py {batch_size}"], "--repeat-script"),
        (["env", "A=1", "./train.sh", "{batch_size}"], "train.sh runs commands of its own"),
        (["docker", "run", "image", "python", "train.py", "{batch_size}"], "docker starts.*Put batchfit inside"),
        (["ssh", "node", "python train.py {batch_size}"], "ssh starts"),
        (["env", "A=1", "kubectl", "exec", "pod", "--", "python", "train.py", "{batch_size}"], "kubectl starts"),
        (["sh", "-c", "cd /; srun python train.py {batch_size}"], "srun starts"),
        (["./keep", "{batch_size}"], "not executable"),
        ([PYTHON, "-c", "print('hello')", "{batch_size}"], "without importing torch.*\nhello"),
        ([PYTHON, "-c", "input('Go on?')", "{batch_size}"], "waits on standard input"),
        ([PYTHON, "-c", "import sys; sys.stdin.buffer.read()", "{batch_size}"], "waits on standard input"),
        (lambda size, other: None, "must take batch_size"),
    ],
)
def test_the_error_names_the_cause(in_tmp_path, program, said):
    Path("keep").write_text("")
    Path("train.sh").write_text("#!/bin/sh\nrm keep\n")
    Path("train.sh").chmod(0o755)
    with pytest.raises(ValueError, match=said) as raised:
        batchfit.size_program(program, progress=False)
    assert len(raised.value.trials) <= 1 and Path("keep").exists()


def test_a_crash_shows_the_programs_own_traceback_within_two_trials(script):
    program = script("""
        for (x,) in DataLoader(TensorDataset(torch.ones(99, 4)), size):
            train(x)
            {}["learning_rate"]
    """)
    with pytest.raises(batchfit.WorkloadError, match="KeyError: 'learning_rate'") as raised:
        program.size()
    assert len(raised.value.trials) == 2 and '{}["learning_rate"]' in raised.value.traceback


def test_an_exit_with_a_message_is_shown(in_tmp_path):
    with pytest.raises(batchfit.WorkloadError, match="exit status 2: -c: error: unrecognized arguments: --bs"):
        code = "import argparse; argparse.ArgumentParser().parse_args()"
        batchfit.size_program([PYTHON, "-c", code, "--bs", "{batch_size}"], progress=False)


def test_a_size_that_changes_nothing_is_refused(script):
    program = script("""
        for (x,) in DataLoader(TensorDataset(torch.ones(99, 4)), 8):
            train(x)
    """)
    with pytest.raises(ValueError, match="changes nothing") as raised:
        program.size(max_size=None)
    assert len(raised.value.trials) == 2


def test_a_python_that_would_run_unguarded_is_ended(in_tmp_path):
    Path("train.py").write_text("import time; time.sleep(5); open('harm', 'w')")
    command = ["sh", "-c", f"PYTHONPATH=. {PYTHON} train.py {{batch_size}}"]
    with pytest.raises(ValueError, match="PYTHONPATH replaced"):
        batchfit.size_program(command, repeat_script=True, progress=False)
    assert not Path("harm").exists()


def test_words_stay_as_they_are():
    command = Command.checked([PYTHON, "a={batch_size},{accumulation_steps}", "{x} {{y}} $HOME; *"], False)
    assert command.filled(8, 2)[1:] == ["a=8,2", "{x} {{y}} $HOME; *"]


@pytest.mark.parametrize("words", ["-u train.py -I", "-m pkg -S", "-W ignore::E -X importtime a.py", "-c -I"])
def test_a_programs_own_flags_are_not_the_interpreters(words):
    assert flag_against_loading(["python", *words.split()]) is None


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("find python train.py {batch_size}", "goes after --"),
        ("find", "either a FACTORY or a command"),
        ("find --precision 16 -- python a.py {batch_size}", "--precision does not apply to a command"),
        ("find a:b --time-budget 5", "--time-budget does not apply to a FACTORY"),
    ],
)
def test_misplaced_flags(capsys, words, said):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("number", "status"), [(2, 130), (9, -9)])
def test_an_interrupted_or_killed_search_leaves_no_process_and_no_file(in_tmp_path, tmp_path_factory, number, status):
    temporary = tmp_path_factory.mktemp("t")
    code = "import os, tempfile, time; tempfile.mkdtemp(); open('pid', 'w').write(str(os.getpid())); time.sleep(99)"
    find = [PYTHON, "-m", "batchfit", "find", "--allow-writes", "pid", "--", PYTHON, "-c", code, "{batch_size}"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    variables = os.environ | {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(in_tmp_path / "compiled")}
    with subprocess.Popen(find, env=variables, stderr=subprocess.DEVNULL, preexec_fn=heed_ctrl_c) as search:
        assert eventually(lambda: Path("pid").exists() and Path("pid").read_text())
        program = psutil.Process(int(Path("pid").read_text()))
        search.send_signal(number)
    assert search.returncode == status
    assert eventually(lambda: not program.is_running() or program.status() == psutil.STATUS_ZOMBIE)
    assert eventually(lambda: not list(temporary.iterdir()))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
