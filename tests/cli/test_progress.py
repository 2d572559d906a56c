import os
import sys

import pytest

from balancedp.cli.progress import Progress


@pytest.mark.parametrize(("total", "lines"), [(1, 1), (3, 3), (1000, 5)])
def test_a_log_gets_a_few_plain_lines(total, lines, capsys):
    with Progress("work", total) as progress:
        for step in range(total):
            progress.advance(f"step {step}")
    printed = capsys.readouterr()
    assert not printed.out
    assert "\r" not in printed.err
    assert printed.err.count("\n") == lines
    assert printed.err.endswith(f"#] 100%  step {total - 1}\n")


def test_a_terminal_gets_one_line_that_fits_and_is_ended_after_an_interrupt(monkeypatch):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 50))
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stderr:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sys, "stderr", stderr)
            with Progress("work", 4) as progress:
                progress.advance("long " * 20)
                progress.advance("short")
                raise KeyboardInterrupt
        text = b""
        while not text.endswith(b"\n"):
            text += shown.read(4096)
    start, long, short = text.decode().strip("\r\n").split("\r")
    assert start.endswith(".]   0%")
    assert len(long) == 49
    assert short == f"work [{'#' * 12}{'.' * 12}]  50%  short".ljust(49)
