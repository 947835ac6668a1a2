"""The evidence that Python ranks log, and that logging changes nothing else. No program here imports torch."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from driver import RANKWISE, rankwise

LOST = "RuntimeError('[gloo/transport/tcp/pair.cc:547] Connection closed by peer')"
# Rank 0 loses its peer once rank 1 has called `disconnect`.
PRELUDE = f"""
import os, sys, time
def disconnect(linger=60):
    open("gone", "w").close()
    time.sleep(linger)
def lose_peer():
    while not os.path.exists("gone"):
        time.sleep(0.01)
    raise {LOST}
def load():
    raise ValueError("bad récord")
"""


def write(text, name="program.py"):
    Path(name).write_text(textwrap.dedent(text), encoding="utf-8")
    return name


def blame(culprit, victim="lose_peer()", wrapper=()):
    ranks = [textwrap.indent(textwrap.dedent(text), "    ") for text in (culprit, victim)]
    program = write(f"{PRELUDE}if os.environ['RANK'] == '1':\n{ranks[0]}\nelse:\n{ranks[1]}\n", "prögram.py")
    outcome = rankwise("run", "-n", 2, *wrapper, program)
    assert outcome.verdict == "failed", outcome.text
    first = outcome.first
    stack = next((detail["text"] for detail in first["details"] if detail["label"] == "stack"), "")
    return first["ranks"], first["cause"], first["summary"], stack.partition("\n")[0]


RAISED = ([1], "exception", "ValueError: bad récord", "prögram.py:11 in load")
LINGERS = "try: load()\nfinally: disconnect()"


@pytest.mark.parametrize(
    "culprit",
    [
        LINGERS,
        "import threading\ntry: load()\nfinally: disconnect(0); threading.Event().wait()",
        "import atexit\natexit.register(disconnect)\nsys.excepthook = lambda *_: None\nload()",
        "try: load()\nexcept ValueError: disconnect(0); sys.exit(1)",
        "try: load()\nexcept ValueError: disconnect(0); os._exit(1)",
        "try: load()\nexcept ValueError: disconnect()",
        "try: load()\nfinally: disconnect(0); lose_peer()",
        "try: load()\nexcept ValueError:\n  disconnect(0); lose_peer()\n  raise",
    ],
)
def test_an_exception_that_is_never_printed_last_is_blamed(culprit):
    assert blame(culprit) == RAISED


def test_a_tab_in_a_message_becomes_spaces():
    _, _, summary, _ = blame("try: raise RuntimeError('in loading:\\n\\tsize mismatch')\nfinally: disconnect()")
    assert summary.split() == ["RuntimeError:", "in", "loading:", "size", "mismatch"] and "\t" not in summary


@pytest.mark.parametrize(
    "victim",
    [
        "try: lose_peer()\nexcept RuntimeError: raise KeyError('step') from None",
        "try: lose_peer()\nexcept RuntimeError: sys.exit(2)",
        "try: lose_peer()\nfinally: None.close()",
        "try: {}['cache']\nexcept KeyError: lose_peer()",
    ],
)
def test_a_lost_peer_stays_a_consequence_whatever_surrounds_it(victim):
    assert blame(LINGERS, victim) == RAISED


@pytest.mark.parametrize("leave", ["sys.exit(3)", "exit(3)"])
def test_an_exit_is_known_before_the_interpreter_has_shut_down(leave):
    found = blame(f"import atexit; atexit.register(disconnect); {leave}")
    assert found == ([1], "exit", "exited with status 3", "prögram.py:13 in <module>")


@pytest.mark.parametrize(
    "bystander",
    [
        "try: load()\nexcept ValueError: disconnect()",
        "try: sys.exit(4)\nexcept SystemExit: pass\ndisconnect()",
        "import threading\nthread = threading.Thread(target=load); thread.start(); thread.join(); disconnect()",
        "import subprocess\nsubprocess.run([sys.executable, '-c', '1 / 0']); disconnect()",
        "if os.fork() == 0: load()\nos.wait(); disconnect()",
    ],
)
def test_what_a_rank_survives_is_not_held_against_it(bystander):
    leaves = "while not os.path.exists('gone'): time.sleep(0.01)\nsys.exit(3)"
    assert blame(bystander, leaves)[:3] == ([0], "exit", "exited with status 3")


@pytest.mark.parametrize("setup", ["pass", "import faulthandler; faulthandler.enable()"])
def test_a_crash_has_its_python_frames(setup):
    assert blame(f"{setup}; os.abort()") == ([1], "signal", "killed by SIGABRT", "prögram.py:13 in <module>")


def test_a_rank_behind_a_shell_is_found():
    assert blame(LINGERS, wrapper=["sh", "-c", '"$0" -c pass; "$0" "$1"; exit $?', sys.executable]) == RAISED


@pytest.mark.parametrize(
    "text",
    [
        "import sys; print('out'); print('err', file=sys.stderr); sys.exit('goodbye')",
        "def f(): raise KeyError(1)\ntry: f()\nfinally: print('cleaned')",
        "import faulthandler, os, sys, threading, signal, sitecustomize\n"
        "print(faulthandler.is_enabled(), len(os.listdir('/proc/self/task')), sys.excepthook is sys.__excepthook__)\n"
        "print(signal.getsignal(signal.SIGTERM), 'torch' in sys.modules, sitecustomize.FROM_SITE)",
        "import json; print(json.FROM_CWD)",
        "import os, signal; os.kill(os.getpid(), signal.SIGTERM)",
        "import os; os.abort()",
    ],
)
def test_a_watched_program_prints_and_ends_as_it_does_alone(text):
    Path("site").mkdir()
    write("FROM_SITE = 1", "site/sitecustomize.py")
    write("FROM_CWD = 1", "json.py")
    options = {"capture_output": True, "env": os.environ | {"PYTHONPATH": str(Path("site").resolve())}}
    alone = subprocess.run([sys.executable, write(text)], **options)
    watched = subprocess.run([RANKWISE, "record", "--watch", "--out", "kept", "program.py"], **options)
    assert (watched.returncode, watched.stdout, watched.stderr) == (alone.returncode, alone.stdout, alone.stderr)
    assert len(list(Path("kept").glob("*/*.python"))) == 1
