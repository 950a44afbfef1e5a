"""llama.cpp's server as a peer. Unlike `llama-bench`, it has the options for an expert cache on the GPU."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PeerFailedError(Exception):
    """It didn't start or answer, which with these settings usually means that VRAM ran out."""


def has_option(program: Path, option: str) -> bool:
    return option in subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout


def _ask(url: str, body: object = None) -> Any:
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request) as response:
            return json.load(response)
    except OSError as error:
        raise PeerFailedError(str(error)) from error


@contextmanager
def serving(program: Path, arguments: Sequence[object]) -> Iterator[str]:
    """Gives its URL, once it has loaded the model."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [program, "--host", "127.0.0.1", "--port", str(port), *map(str, arguments)]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                try:
                    _ask(f"{url}/health")
                    break
                except PeerFailedError:
                    if process.poll() is not None:
                        raise
                    time.sleep(0.2)
            yield url
        except PeerFailedError as error:
            log.seek(0)
            raise PeerFailedError(f"{error}. Its log ends:\n{log.read()[-1000:]}") from error
        finally:
            process.kill()


def complete(url: str, prompt: list[int], tokens: int, options: dict[str, object]) -> tuple[float, float]:
    """Its rates of prefill and of decoding, in tokens a second."""
    body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False, **options}
    timings = _ask(f"{url}/completion", body)["timings"]
    return timings["prompt_per_second"], timings["predicted_per_second"]
