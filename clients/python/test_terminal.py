"""`deltafin chat` on a real terminal, where lines are edited and recalled."""

import json
import os
import pty
import select
import signal
import tempfile
import time
import unittest
from pathlib import Path

from serving import GREETING, MODEL, START_SECONDS

UP, LEFT, BACKSPACE, HOME, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x7f", "\x01", "\x03", "\x04"
# A line editor turns bracketed paste on when it is ready for keys.
READY = "\x1b[?2004h"


class Terminal:
    def __init__(self, root: str, *flags: str) -> None:
        self.process, self.descriptor = pty.fork()
        if self.process == 0:
            binary = os.environ["DELTAFIN_BINARY"]
            # Nothing listens on port 0, so it loads its own model.
            options = ["--model", MODEL, "--model-root", root, "--port=0", "--max-new=40", *flags]
            os.execve(binary, [binary, "chat", *options], {**os.environ, "TERM": "xterm"})
        self.shown = self.read_until(READY)

    def read_until(self, text: str) -> str:
        shown, deadline = b"", time.monotonic() + START_SECONDS
        while text.encode() not in shown:
            if not select.select([self.descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
                os.kill(self.process, signal.SIGKILL)
                raise TimeoutError(shown)
            shown += os.read(self.descriptor, 4096)
        return shown.decode()

    def type(self, keys: str) -> str:
        os.write(self.descriptor, keys.encode())
        return self.read_until(READY)

    def leave(self) -> int:
        os.write(self.descriptor, CTRL_D.encode())
        status = os.waitpid(self.process, 0)[1]
        os.close(self.descriptor)
        return status


def questions(root: str) -> list[str]:
    newest = max(Path(root, "chats").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [message["content"] for message in json.loads(newest.read_text())["messages"] if message["role"] == "user"]


class TerminalTest(unittest.TestCase):
    def test_lines_are_edited_pasted_and_recalled_in_a_later_run(self) -> None:
        with tempfile.TemporaryDirectory() as root:
            first = Terminal(root)
            first.type(f"never sent{CTRL_C}")
            self.assertIn(GREETING, first.type(f"elx!{LEFT}{BACKSPACE}lo{HOME}H\r"))
            first.type("\x1b[200~two\nlines\x1b[201~\r")
            self.assertEqual(first.leave(), 0)
            self.assertEqual(questions(root), ["Hello!", "two\nlines"])

            second = Terminal(root, "--resume")
            self.assertIn(GREETING, second.shown)
            second.type(f"{UP}{UP}{UP}\r")
            self.assertEqual(second.leave(), 0)
            self.assertEqual(questions(root), ["Hello!", "two\nlines", "Hello!"])
