"""The benchmark's client: an ordinary pika publisher that waits for each confirm.

gap_client.py publish URL LEDGER --seconds N   Publishes, and writes what it saw to LEDGER.
gap_client.py audit LEDGER URL...              Empties the queue on each broker, and prints the
                                               ledger with the number of messages lost.
"""

import json
import os
import sys
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pika
from pika.adapters.blocking_connection import BlockingChannel

PACE = 0.005
RETRY_PAUSE = 0.1


@dataclass
class Run:
    queue: str = field(default_factory=lambda: f"confirm-gap-{uuid.uuid4().hex}")
    confirms: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)


def connect(url: str, queue: str) -> BlockingChannel:
    channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
    channel.queue_declare(queue, durable=True)
    return channel


def keep_publishing(url: str, run: Run) -> None:
    persistent = pika.BasicProperties(delivery_mode=2)
    while True:
        try:
            channel = connect(url, run.queue)
            channel.confirm_delivery()
            while True:
                due = time.monotonic() + PACE
                body = str(len(run.confirms))
                channel.basic_publish("", run.queue, body, persistent, mandatory=True)
                run.confirms.append(time.monotonic())
                time.sleep(max(0.0, due - time.monotonic()))
        except Exception as error:  # noqa: BLE001 - pika's errors have no common base
            run.errors[type(error).__name__] += 1
            time.sleep(RETRY_PAUSE)


def publish(url: str, ledger: Path, seconds: float) -> None:
    run, began = Run(), time.monotonic()
    threading.Thread(target=keep_publishing, args=(url, run), daemon=True).start()
    time.sleep(seconds)
    times = [began, *run.confirms, time.monotonic()]
    gap = max(times[i + 1] - times[i] for i in range(len(times) - 1))
    seen = {"queue": run.queue, "confirmed": len(times) - 2, "errors": run.errors}
    ledger.write_text(json.dumps(seen | {"longest_gap_s": gap}))
    # The publisher may be blocked for good.
    os._exit(0)


def audit(ledger: Path, urls: list[str]) -> None:
    seen = json.loads(ledger.read_text())
    missing = set(range(seen["confirmed"]))
    for url in urls:
        channel = connect(url, seen["queue"])
        while (body := channel.basic_get(seen["queue"], auto_ack=True)[2]) is not None:
            missing.discard(int(body))
        channel.queue_delete(seen["queue"])
    print(json.dumps(seen | {"lost_confirmed": len(missing)}))


match sys.argv[1:]:
    case ["publish", url, ledger, "--seconds", seconds]:
        publish(url, Path(ledger), float(seconds))
    case ["audit", ledger, *urls]:
        audit(Path(ledger), urls)
    case _:
        sys.exit(__doc__)
