"""`run_command` on POSIX. What holds on every system is in portable/."""

import random
import re
import shlex
from contextlib import suppress

import pytest
from support import ROOT, is_alive, lines, python, wait_for

from piggycron import Scheduler
from piggycron.tasks import run_command

BETWEEN = "> >> < << | || && ; 2> 2>> &> |&"
AT_THE_END = "& 2>&1 >&2 >/dev/null 2>/dev/null >>a.log <a.sql"


def logs_so_far(scheduler):
    with scheduler.dispatcher.site.store.read() as db:
        return [run.log for run in db.unfinished_runs(None)]


@pytest.mark.parametrize(
    "line",
    [
        *(f"echo x {sign} f" for sign in BETWEEN.split()),
        *(f"echo x {end}" for end in AT_THE_END.split()),
        "find . -exec rm {} ; | wc",
        "sh job.sh > out",
    ],
)
def test_shell_syntax_is_refused_and_the_shell_is_named(line):
    with pytest.raises(ValueError, match="sh -c"):
        run_command(line.split(), timeout="1s")


@pytest.mark.parametrize(
    ("argv", "output"),
    [
        (["find", ".", "-name", "a", "-exec", "echo", "{}", ";", "-print"], "./a\n./a"),
        (["find", ".", "-name", "a", "-exec", "echo", "{}", ";"], "./a"),
        (["cut", "-d", "|", "-f", "2", "a"], "y"),
        (["echo", "<html>", ">=2", ">chr1", "a > b", "a|b"], "<html> >=2 >chr1 a > b a|b"),
        (["sh", "-c", "echo x > f && cat f"], "x"),
        (["sh", "-c", 'echo "$@"', "sh", ">", "f"], "> f"),
    ],
)
def test_the_same_signs_as_values_are_passed_on(tmp_path, argv, output):
    (tmp_path / "a").write_text("x|y\n")
    assert run_command(argv, timeout="30s", cwd=tmp_path)() == output


@pytest.mark.parametrize(
    "argv",
    [
        ["echo", "x", ">$HOME/f.txt"],
        ["echo", "x", ">>${LOG}"],
        ["echo", "x", ">dump-$(date +%F).sql"],
        ["echo", "x", "> f.txt"],
        ["echo", "x", "> /dev/null 2>&1"],
        ["echo", "x", "|gzip"],
        ["echo", "x", "| /bin/gzip -9 > f.gz"],
        ["grep", "x", "log", "> f.txt"],
        ["sh", "-c", "echo x", ">", "f"],
        ["sh", "-c", "echo", "x", ">", "f"],
        ["bash", "-lc", "echo $HOME", "|", "gzip"],
    ],
    ids=" ".join,
)
def test_shell_syntax_is_refused_also_within_an_item_or_after_a_shells_line(argv):
    with pytest.raises(ValueError, match="sh -c"):
        run_command(argv, timeout="1s")


@pytest.mark.parametrize(
    "argv",
    [
        ["echo", ">=1.0", ">1.0rc1", "<2.0.dev1", "> 1.5", ">$5", "</p>", "<a@example.org>"],
        ["echo", "> Thanks.", "> see f.txt", "|a|b|", "|foo", "|gzip|xz", "| sort | name |"],
        ["grep", "-E", "|gzip", "log"],
        ["grep", "-e", "x", "-e", "> f.txt", "log"],
        ["sh", "-c", 'echo "$0"', ">"],
        ["bash", "-ec", 'for word; do echo "$word"; done', "bash", ">", "f"],
    ],
    ids=" ".join,
)
def test_text_that_only_resembles_shell_syntax_is_accepted(argv):
    run_command(argv, timeout="1s")


def test_any_argument_is_refused_or_arrives_unchanged():
    choose = random.Random(1)
    for _ in range(40):
        text = "".join(choose.choices("<>|&;2a./ '\"$\\", k=choose.randint(1, 4)))
        with suppress(ValueError):
            assert run_command(["printf", "[%s]", text], timeout="30s")() == f"[{text}]"


@pytest.mark.parametrize(
    ("text", "mode", "before", "cause"),
    [
        (b"#!/bin/sh\r\necho hi\r\n", 0o755, [], "CRLF"),
        (b"#!/bin/sh -e\r\necho hi\r\n", 0o755, [], "CRLF"),
        (b"#!/usr/bin/env sh\r\necho hi\r\n", 0o755, [], "CRLF"),
        (b"cd /\r\ntrue\r\n", 0o644, ["sh"], "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\necho hi\n", 0o755, [], "byte order mark"),
        (b"#!/no/python\n", 0o755, [], "interpreter '/no/python', which does not exist"),
        (b"echo hi\n", 0o755, [], "no #! line"),
        (b"#!/bin/sh\n", 0o644, [], "not executable"),
    ],
)
def test_a_script_that_cannot_run_fails_with_the_cause(
    scheduler, tmp_path, text, mode, before, cause
):
    (tmp_path / "job").write_bytes(text)
    (tmp_path / "job").chmod(mode)
    scheduler.add(run_command([*before, "./job"], timeout="30s", cwd=tmp_path), every="1h")
    [run] = scheduler.run_due()
    assert run.outcome == "failed"
    assert cause in run.summary


@pytest.mark.parametrize(
    "setup",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.signal(signal.SIGCHLD, reap)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "from gevent import monkey; monkey.patch_all()",
    ],
    ids=["ignored", "reaped", "blocked", "gevent"],
)
def test_the_status_is_true_whatever_the_site_does_with_sigchld(setup):
    code = f"""
        import contextlib, os, signal
        def reap(*_):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
        {setup}
        from piggycron.tasks import run_command
        for line in ("echo fine", "exit 3", "kill $$"):
            try:
                print(run_command(["sh", "-c", line], timeout="30s")())
            except Exception as error:
                print(str(error).strip(": \\n"))
    """
    results = python(code).stdout.splitlines()
    assert results == ["fine", "'sh' exited with status 3", "'sh' died of signal 15"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("kill -9 $$", "died of signal 9"),
        ("trap 'exit 0' TERM; sleep 300 & wait", "killed after"),
        ("exec >&- 2>&-; sleep 300", "killed after"),
        ("yes", "killed after"),
        ("kill -STOP $$", "killed after"),
    ],
)
def test_an_end_that_is_no_clean_exit_is_a_failure(line, cause):
    with pytest.raises(Exception, match=cause):
        run_command(["sh", "-c", line], timeout="2s")()


def test_a_command_whose_supervisor_is_killed_fails_and_is_killed_too(scheduler, tmp_path):
    line = "echo $$ > pid; echo hi; until [ -e go ]; do sleep 0.02; done; kill -9 $PPID; sleep 300"
    scheduler.add(run_command(["sh", "-c", line], timeout="60s", cwd=tmp_path), every="1h")
    scheduler.poke()
    wait_for(lambda: logs_so_far(scheduler) == ["hi\n"])
    (tmp_path / "go").touch()
    assert "exit status is unknown" in wait_for(scheduler.history)[0].summary
    wait_for(lambda: not is_alive(lines(tmp_path / "pid")[0]))


def test_a_script_may_signal_its_own_group():
    assert run_command(["sh", "-c", "trap '' TERM; kill 0; echo ok"], timeout="30s")() == "ok"


def test_a_pipeline_in_a_command_ends_as_it_does_in_a_terminal():
    assert run_command(["sh", "-c", "yes | head -1"], timeout="30s")() == "y"


def test_output_is_in_the_log_while_the_command_runs(scheduler, tmp_path):
    line = "echo one; printf two; until [ -e go ]; do sleep 0.02; done"
    scheduler.add(run_command(["sh", "-c", line], timeout="60s", cwd=tmp_path), every="1h")
    scheduler.poke()
    wait_for(lambda: logs_so_far(scheduler) == ["one\ntwo\n"])
    (tmp_path / "go").touch()
    assert wait_for(scheduler.history)[0].outcome == "ok"


def test_commands_side_by_side_keep_their_output_apart(scheduler):
    @scheduler.task(concurrency=3)
    def count(name):
        line = f"for n in 1 2 3; do echo {shlex.quote(name)}; sleep 0.05; done"
        run_command(["sh", "-c", line], timeout="30s")()

    count.schedule_many({"key": name, "kwargs": {"name": name}} for name in "abc")
    logs = {run.key: run.log for run in scheduler.run_due()}
    assert logs == {name: f"{name}\n" * 3 for name in "abc"}


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    page = (ROOT / "docs/commands.md").read_text()
    (tmp_path / "uploads").mkdir()
    names = {"__file__": str(tmp_path / "wsgi.py")}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    (tmp_path / "site.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    schedulers = names["scheduler"], Scheduler.from_toml(tmp_path / "site.toml")
    runs = [run for scheduler in schedulers for run in scheduler.run_due()]
    assert [run.outcome for run in runs] == ["ok"] * 3
