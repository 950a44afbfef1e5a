"""A client in a process of its own: `worker MODEL ROUNDS CHUNK [freeze]` prints a digest of its logits each round."""

import hashlib
import os
import signal
import sys

import colibri_client
from colibrid.ipc.connection import Connection
from tests.support import tiny

TOKENS = tiny.TOKENS[:48]


def digest(logits):
    return hashlib.sha256(logits.tobytes()).hexdigest()


def digest_of(model, tokens=TOKENS, **options):
    with colibri_client.load(model, **options) as loaded:
        return digest(loaded.logits(tokens))


def freeze_at_first_answer():
    """Stop in the middle of a layer, holding the slots that the daemon has just filled."""
    receive = Connection.receive

    def receive_and_stop(self, request_id):
        Connection.receive = receive
        answer = receive(self, request_id)
        print("frozen", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        return answer

    Connection.receive = receive_and_stop


def main(model, rounds, chunk, freeze=None):
    with colibri_client.load(model, prefill_chunk=int(chunk)) as loaded:
        print("ready", flush=True)
        sys.stdin.readline()
        if freeze:
            freeze_at_first_answer()
        for _ in range(int(rounds)):
            print(digest(loaded.logits(TOKENS)), flush=True)


def start_together(sandbox, *argument_lists):
    workers = [sandbox.spawn_python("tests.support.worker", *arguments) for arguments in argument_lists]
    for worker in workers:
        assert worker.stdout.readline() == "ready\n", worker.stderr.read()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    return workers


def digests_of(worker):
    digests = worker.stdout.read().split()
    assert worker.wait() == 0, worker.stderr.read()
    return digests


if __name__ == "__main__":
    main(*sys.argv[1:])
