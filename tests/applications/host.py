"""Runs the `service.py` of the working directory for a `Version`, and keeps traffic going."""

import itertools
import os
import pickle
import sys
import threading
import time
import traceback

sys.path[0] = ""
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

import service  # noqa: E402

rounds, failures = [], []


def serve(tag, *scenarios):
    def run():
        try:
            for round in itertools.count():
                for name in scenarios:
                    getattr(service, name)(f"{tag} {round} {name}")
                rounds.append(round)
                time.sleep(0.1)
        except Exception:
            failures.append(traceback.format_exc())

    threading.Thread(target=run, daemon=True).start()


def served():
    """Returns after the round under way, and raises if any round has failed."""
    before = len(rounds)
    while len(rounds) == before and not failures:
        time.sleep(0.01)
    assert not failures, failures[0]


while True:
    name, args, options = pickle.load(sys.stdin.buffer)
    try:
        function = {"serve": serve, "served": served}.get(name) or getattr(service, name)
        reply = function(*args, **options), None
    except Exception:
        reply = None, traceback.format_exc()
    pickle.dump(reply, replies)
    replies.flush()
