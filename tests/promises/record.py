"""Store one of everything with this release: `python -m tests.promises.record`. Later releases must open it all.

Run it once for each release that changes a format. An archive that has been released is never written again.
"""

import importlib.metadata
import json
import os
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import colibri_client
from colibri_kernels import ARITHMETIC_VERSION
from tests.kv.helpers import answer_once, chat, conversation, saved_files
from tests.support import tiny
from tests.support.gguf_files import Type, write_gguf
from tests.support.hub import serve_hub
from tests.support.sandbox import ROOT, Sandbox
from tests.support.worker import TOKENS, digest_of

ARCHIVES = ROOT / "tests/data"
PROMPT = list(b"Seventy bytes of a prompt, which is two whole blocks and a little more")
# With a base that rounds to 1, RoPE takes no power that CPUs round differently.
CONFIG = {"intermediate_size": 32, "num_local_experts": 4, "rope_theta": 1 + 1e-12}
SETTINGS = 'ram = "64M"\nvram = 0\nshare-vram = false\nkv-disk = "1G"\nidle-timeout = "2h"\npreload = false\n'


def logits_beside(archive):
    """The archive has only their digests, which say nothing once the arithmetic has changed."""
    return archive.with_name(archive.name.replace("stored-by", "logits-of").replace(".tar.xz", ".npz"))


def logits_of(name):
    with colibri_client.load(name) as model:
        return model.logits(TOKENS)


def _pull_gguf(sandbox, scratch, target):
    source = tiny.write_model(scratch / "for gguf", **CONFIG | {"rope_theta": 5000.0})
    write_gguf(source, scratch / "hub/acme/tiny/tiny-Q4_0.gguf", Type.Q4_0)
    with serve_hub(scratch / "hub") as (address, _):
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(scratch / "hf"), "NO_PROXY": "127.0.0.1"}
        sandbox.colibrid("pull", "acme/tiny:Q4_0", "--name=gguf", f"--to={target}", env=hub)


def _store_everything(sandbox, scratch, stored):
    source = tiny.write_model(scratch / "source", **CONFIG)
    (template := scratch / "own.jinja").write_text("Own " + tiny.TEMPLATE)
    (sandbox.home / "config.toml").write_text(SETTINGS)
    sandbox.colibrid("pull", source, "--name=plain", f"--to={stored / 'plain'}")
    sandbox.colibrid("pull", source, "--name=packed", f"--to={stored / 'packed'}", "--quant=int8", "--compress")
    _pull_gguf(sandbox, scratch, stored / "gguf")
    sandbox.colibrid("add", stored / "plain", f"--chat-template={template}")
    sandbox.colibrid("mirror", "plain", stored / "copied mirror")
    sandbox.colibrid("mirror", "plain", stored / "packed mirror", "--compress")
    sandbox.client("atlas", "plain", "--tokens=16")
    chat(sandbox, ["Hé"], "plain", "--session=notes")
    expected = {"uid": os.getuid(), "answer": answer_once("plain", PROMPT, max_tokens=16).token_ids}
    expected |= {"arithmetic": ARITHMETIC_VERSION, "prompt": PROMPT}
    expected |= {"logits": {name: digest_of(name) for name in ("plain", "packed")}}
    saved_files(sandbox)
    sandbox.colibrid("stop")
    layers = json.loads(sandbox.colibrid("inspect", "plain", "--json").stdout)["layers"]
    return expected | {"heat": [layer["heat"] for layer in layers], "conversation": conversation("notes")}


def _plain(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith((".log", ".lock", "lock.mdb", "/run")) else member


def main():
    with tempfile.TemporaryDirectory(prefix="colibrid-") as folder:
        scratch, stored = Path(folder, "scratch"), Path(folder, "stored")
        (home := stored / "home").mkdir(parents=True)
        os.environ["COLIBRI_HOME"] = str(home)
        with closing(Sandbox(home)) as sandbox:
            (stored / "expected.json").write_text(json.dumps(_store_everything(sandbox, scratch, stored)))
        with tarfile.open(ARCHIVES / f"stored-by-{importlib.metadata.version('colibrid')}.tar.xz", "x:xz") as archive:
            archive.add(stored, ".", filter=_plain)
        with closing(Sandbox(home)):
            np.savez_compressed(logits_beside(Path(archive.name)), **{x: logits_of(x) for x in ("plain", "packed")})


if __name__ == "__main__":
    main()
