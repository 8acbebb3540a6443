"""A server for the SDKs' tests: k3-mini, served by the binary that DELTAFIN_BINARY names."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

MODEL = "k3-mini"
START_SECONDS = 120
GREETING = "Hello! I'm k3-mini. How can I help you today?"
GREETING_REASONING = "The user greets me. I'll answer briefly."
WEATHER = '{"temperature": 4, "condition": "cloudy"}'
WEATHER_REPORT = "The weather in Oslo: temperature 4, condition cloudy."
WEATHER_DESCRIPTION = "Get the current weather for a city."
WEATHER_SCHEMA: dict[str, object] = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Person(BaseModel):
    name: str
    age: int
    city: str


class Place(BaseModel):
    city: str


@contextmanager
def serve(*flags: str) -> Iterator[str]:
    """Yields the origin of a fresh server."""
    with tempfile.TemporaryDirectory() as root:
        # Without the memo, no test is answered from another's reply.
        options = ["--model", MODEL, "--model-root", root, "--port", "0", "--response-memo-entries", "0"]
        command = [os.environ["DELTAFIN_BINARY"], "serve", *options, "--max-tokens", "256", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            deadline = threading.Timer(START_SECONDS, server.kill)
            deadline.start()
            try:
                assert server.stderr
                log = ""
                for line in server.stderr:
                    if line.startswith("listening on "):
                        break
                    log += line
                else:
                    raise RuntimeError(f"the server did not start:\n{log}")
                deadline.cancel()
                yield line.split()[-1]
            finally:
                deadline.cancel()
                server.kill()


def user(content: str) -> list[Any]:
    return [{"role": "user", "content": content}]
