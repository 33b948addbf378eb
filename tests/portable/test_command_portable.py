"""`run_command`, on every system."""

import json
import os
import sys
from pathlib import Path

import pytest
from anywhere import WINDOWS, is_alive, kill, only_windows, script
from support import lines, running_python, wait_for

from piggycron.tasks import run_command
from piggycron.testing import sandbox

FAMILY = """
import subprocess, sys
child = "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(300)"
print("started", flush=True)
child = subprocess.Popen([sys.executable, "-c", child])
if sys.argv[1:] == ["wait"]:
    child.wait()
"""


def run_as_task(scheduler, argv, **options):
    scheduler.add(run_command(argv, **{"timeout": "60s", **options}), every="1h")
    [run] = scheduler.run_due()
    return run


def test_arguments_reach_the_command_as_text():
    texts = ["a b", "", 'say "hi"', "back\\", "%PATH% $HOME", "x & y > z", "*", "счёт"]
    command = script("import json, sys; print(json.dumps(sys.argv[1:]))", *texts)
    assert json.loads(run_command(command, timeout="60s")()) == texts


def test_output_and_errors_go_to_the_log_in_order_with_no_line_broken(scheduler):
    code = "import os\nfor byte in 'één\\r\\n\\ntwo\\n'.encode(): os.write(1, bytes([byte]))\n"
    run = run_as_task(scheduler, script(f"{code}os.write(2, b'three')"))
    assert run.log == "één\n\ntwo\nthree\n"
    assert run.detail == "één\n\ntwo\nthree"


def test_a_failure_gives_its_status_and_keeps_its_output(scheduler):
    run = run_as_task(scheduler, script("import sys; print('disk on fire'); sys.exit(7)"))
    assert run.outcome == "failed"
    assert run.summary.endswith("exited with status 7: disk on fire")
    assert run.log == "disk on fire\n"


def test_a_timeout_kills_what_the_command_started(tmp_path):
    with pytest.raises(TimeoutError, match=r"killed after 5 seconds\nstarted"):
        run_command(script(FAMILY, "wait"), timeout="5s", cwd=tmp_path)()
    wait_for(lambda: not any(map(is_alive, lines(tmp_path / "pid"))))


def test_a_command_dies_with_a_killed_worker(tmp_path):
    code = f"""
        import os
        from piggycron.tasks import run_command
        print(os.getpid(), file=open("worker", "w"), flush=True)
        run_command({script(FAMILY, "wait")!r}, timeout="1h")()
    """
    with running_python(code, cwd=tmp_path):
        [pid] = wait_for(lambda: lines(tmp_path / "pid"))
        kill(lines(tmp_path / "worker")[0])
    wait_for(lambda: not is_alive(pid))


def test_a_finished_command_may_leave_a_daemon_behind(tmp_path):
    assert run_command(script(FAMILY), timeout="60s", cwd=tmp_path)() == "started"
    [pid] = wait_for(lambda: lines(tmp_path / "pid"))
    assert is_alive(pid)
    kill(pid)


def test_a_program_is_found_from_cwd():
    python = Path(sys.executable)
    command = run_command([f"./{python.name}", "-c", "print(1)"], timeout="60s", cwd=python.parent)
    assert command() == "1"


@pytest.mark.parametrize(
    ("argv", "cwd", "cause"),
    [
        (["no-such-program"], ".", "no such program on the site's PATH"),
        (["tar -czf a.tgz a"], ".", "each argument its own item"),
        (script("pass"), "gone", "is not a folder"),
    ],
)
def test_a_command_that_cannot_start_says_why(tmp_path, argv, cwd, cause):
    with pytest.raises(OSError, match=cause):
        run_command(argv, timeout="60s", cwd=tmp_path / cwd)()


def test_the_sandbox_runs_a_command_only_if_its_task_is_named(scheduler, tmp_path):
    command = run_command(script("open('ran', 'w').close()"), timeout="60s", cwd=tmp_path)
    task = scheduler.add(command, every="1h")
    with sandbox(scheduler) as box:
        box.advance("1h")
    assert not (tmp_path / "ran").exists()
    with sandbox(scheduler, only=[task]) as box:
        box.advance()
    assert (tmp_path / "ran").exists()


def test_a_script_on_the_path_is_found_by_its_bare_name(tmp_path, monkeypatch):
    if WINDOWS:
        (tmp_path / "greet.cmd").write_text("@echo hello %1")
    else:
        (tmp_path / "greet").write_text('#!/bin/sh\necho hello "$1"')
        (tmp_path / "greet").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert run_command(["greet", "Ann"], timeout="60s")() == "hello Ann"


@only_windows
@pytest.mark.parametrize("text", ["a&b", "%PATH%", 'say "hi"'])
def test_text_that_a_batch_file_would_take_for_code_is_refused(tmp_path, text):
    (tmp_path / "greet.bat").write_text("@echo hello %1")
    with pytest.raises(OSError, match="a batch file cannot be given this text"):
        run_command([tmp_path / "greet.bat", text], timeout="60s")()
