"""An ordinary Celery application, with its worker. See ../run for its modes."""

import json
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery

PATIENCE = 90

if __name__ == "__main__":
    os.environ["BROKER_URL"] = sys.argv[2]
    os.environ["QUEUE"] = f"celery-{uuid.uuid4()}"

app = Celery("main", broker=os.environ["BROKER_URL"], backend="rpc://")
app.conf.task_default_queue = os.environ["QUEUE"]
app.conf.task_acks_late = True
app.conf.broker_transport_options = {"confirm_publish": True}


def add(left: int, right: int) -> int:
    return left + right


def succeed_at_last(task: Any) -> int:
    retries: int = task.request.retries
    if retries < 2:
        raise task.retry(countdown=1)
    return retries


adding = app.task(name="add")(add)
retrying = app.task(name="retry", bind=True)(succeed_at_last)


def use_queue(kind: str) -> None:
    app.conf.task_default_queue_type = kind
    # A countdown on a quorum queue goes through exchanges that route by topic.
    app.conf.task_default_exchange_type = "topic" if kind == "quorum" else "direct"


use_queue(os.environ.get("QUEUE_TYPE", "classic"))


@contextmanager
def worker() -> Iterator[None]:
    command = [
        sys.executable,
        "-m",
        "celery",
        "--app=main",
        "worker",
        "--pool=threads",
        "--concurrency=2",
        f"--hostname={os.environ['QUEUE']}@localhost",
    ]
    process = subprocess.Popen(
        [*command, "--loglevel=info"],
        cwd=os.path.dirname(os.path.abspath(__file__)),
        env={**os.environ, "C_FORCE_ROOT": "true", "PYTHONDONTWRITEBYTECODE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    ready = threading.Event()

    def read_log() -> None:
        for line in process.stdout or []:
            if " INFO/" not in line:
                sys.stderr.write(line)
            elif line.endswith(" ready.\n"):
                ready.set()

    threading.Thread(target=read_log, daemon=True).start()
    try:
        if not ready.wait(PATIENCE):
            raise TimeoutError("the worker has not started")
        yield
    finally:
        process.kill()


def scenarios() -> None:
    with worker():
        print("a result:", adding.delay(1, 2).get(PATIENCE))
        # The worker holds these, and must raise its prefetch to get any other.
        for _ in range(20):
            adding.apply_async((0, 0), countdown=3600)
        print("past tasks that wait:", adding.delay(3, 4).get(PATIENCE))
        print("after a countdown:", adding.apply_async((5, 6), countdown=1).get(PATIENCE))
        print("retries:", retrying.delay().get(PATIENCE))


def failover() -> None:
    ended = threading.Event()

    def await_end() -> None:
        sys.stdin.read()
        ended.set()

    with worker():
        threading.Thread(target=await_end, daemon=True).start()
        done, wrong = 0, 0
        while not ended.wait(0.1):
            wrong += adding.delay(done, 1).get(PATIENCE) != done + 1
            done += 1
            if done == 1:
                print("ready", flush=True)
    print(json.dumps({"confirmed": done, "lost": 0, "errors": wrong}), flush=True)


if __name__ == "__main__":
    {"scenarios": scenarios, "failover": failover}[sys.argv[1]]()
