"""The test program on pika. See ../run for its modes."""

import itertools
import json
import sys
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pika
from pika import exceptions
from pika.adapters.blocking_connection import BlockingChannel
from pika.spec import Basic, BasicProperties

PREFIX = f"pika-{uuid.uuid4().hex}"
REPLY_TO = "amq.rabbitmq.reply-to"


@dataclass
class Delivery:
    tag: int
    properties: BasicProperties
    body: bytes


def connect(**settings: object) -> pika.BlockingConnection:
    parameters = pika.URLParameters(sys.argv[2])
    for name, value in settings.items():
        setattr(parameters, name, value)
    return pika.BlockingConnection(parameters)


def check(name: str, result: object, expected: object) -> None:
    print(f"{name}: {result}", flush=True)
    if result != expected:
        sys.exit(f"{name}: expected {expected}")


def wait(channel: BlockingChannel, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 20
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        channel.connection.process_data_events(0.05)


def declare(channel: BlockingChannel, name: str, **arguments: Any) -> str:
    queue = f"{PREFIX}.{name}"
    channel.queue_declare(queue, durable=True, arguments=arguments)
    return queue


def depth(channel: BlockingChannel, queue: str) -> int | None:
    count: int | None = channel.queue_declare(queue, passive=True).method.message_count
    return count


def consume(channel: BlockingChannel, queue: str, *, auto_ack: bool) -> list[Delivery]:
    arrived: list[Delivery] = []

    def receive(_: BlockingChannel, method: Any, properties: BasicProperties, body: bytes) -> None:
        arrived.append(Delivery(method.delivery_tag, properties, body))

    channel.basic_consume(queue, receive, auto_ack=auto_ack)
    return arrived


def publish(channel: BlockingChannel, queue: str, properties: BasicProperties | None = None) -> str:
    try:
        channel.basic_publish("", queue, b"m", properties, mandatory=True)
    except exceptions.UnroutableError as error:
        returned: Any = error.messages[0].method
        return f"returned {returned.reply_code} {returned.reply_text}"
    except exceptions.NackError:
        return "nack"
    return "ack"


def confirms(channel: BlockingChannel) -> None:
    queue = declare(channel, "confirms", **{"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    check("confirm", publish(channel, queue), "ack")
    check("full queue", publish(channel, queue), "nack")
    check("mandatory", publish(channel, f"{PREFIX}.missing"), "returned 312 NO_ROUTE")
    channel.queue_delete(queue)


def get(channel: BlockingChannel) -> None:
    queue = declare(channel, "get")
    channel.confirm_delivery()
    check("get empty", channel.basic_get(queue)[0], None)
    publish(channel, queue)
    first: Any = channel.basic_get(queue)
    check("get", (first[2], first[0].redelivered), (b"m", False))
    channel.basic_reject(first[0].delivery_tag, requeue=True)
    wait(channel, lambda: depth(channel, queue) == 1)
    second: Any = channel.basic_get(queue)
    check("get after reject", (second[2], second[0].redelivered), (b"m", True))
    channel.basic_ack(second[0].delivery_tag)
    # Closing would put the message back if the ack had been lost.
    other = channel.connection.channel()
    channel.close()
    check("get after ack", other.basic_get(queue)[0], None)
    other.queue_delete(queue)


def prefetch(channel: BlockingChannel) -> None:
    queue = declare(channel, "prefetch")
    channel.confirm_delivery()
    for _ in range(5):
        publish(channel, queue)
    channel.basic_qos(prefetch_count=2)
    arrived = consume(channel, queue, auto_ack=False)

    def settled(count: int) -> str:
        wait(channel, lambda: len(arrived) >= count)
        waiting = depth(channel, queue)
        channel.connection.process_data_events(0)
        return f"{len(arrived)} arrived, {waiting} waiting"

    check("prefetch", settled(2), "2 arrived, 3 waiting")
    channel.basic_ack(arrived[1].tag, multiple=True)
    check("prefetch after ack", settled(4), "4 arrived, 1 waiting")
    channel.queue_delete(queue)


def transactions(channel: BlockingChannel) -> None:
    queue = declare(channel, "transactions")
    channel.tx_select()
    channel.basic_publish("", queue, b"dropped")
    channel.tx_rollback()
    check("rollback", depth(channel, queue), 0)
    channel.basic_publish("", queue, b"kept")
    check("before commit", depth(channel, queue), 0)
    channel.tx_commit()
    check("commit", channel.basic_get(queue, auto_ack=True)[2], b"kept")
    channel.queue_delete(queue)


def cancel(channel: BlockingChannel) -> None:
    queue = declare(channel, "cancel")
    notices: list[Any] = []
    channel.add_on_cancel_callback(notices.append)
    tag = channel.basic_consume(queue, lambda *_: None)
    channel.connection.channel().queue_delete(queue)
    wait(channel, lambda: notices)
    check("cancel notice", notices[0].method.consumer_tag == tag, True)


def direct_reply(channel: BlockingChannel) -> None:
    queue = declare(channel, "requests")
    replies = consume(channel, REPLY_TO, auto_ack=True)
    with connect() as connection:
        server = connection.channel()
        requests = consume(server, queue, auto_ack=True)
        channel.basic_publish("", queue, b"ping", BasicProperties(reply_to=REPLY_TO))
        wait(server, lambda: requests)
        server.basic_publish("", str(requests[0].properties.reply_to), b"pong")
        wait(channel, lambda: replies)
    check("direct reply-to", (requests[0].body, replies[0].body), (b"ping", b"pong"))
    channel.queue_delete(queue)


def fan_out(channel: BlockingChannel) -> None:
    exchange = f"{PREFIX}.fanout"
    channel.exchange_declare(exchange, "fanout")
    inboxes = []
    for _ in range(2):
        queue = str(channel.queue_declare("", exclusive=True).method.queue)
        channel.queue_bind(queue, exchange)
        inboxes.append(consume(channel, queue, auto_ack=True))
    channel.basic_publish(exchange, "", b"all")
    wait(channel, lambda: all(inboxes))
    check("fan-out", [inbox[0].body for inbox in inboxes], [b"all", b"all"])
    channel.exchange_delete(exchange)


def content(channel: BlockingChannel) -> None:
    queue = declare(channel, "content")
    body = bytes(i % 251 for i in range(300 * 1024))
    sent = BasicProperties(
        content_type="application/octet-stream",
        content_encoding="identity",
        headers={"flag": True, "list": [1, "two"], "table": {"n": 2**40}, "text": "a"},
        delivery_mode=2,
        priority=3,
        correlation_id="correlation",
        reply_to="reply",
        expiration="600000",
        message_id="message",
        timestamp=1_700_000_000,
        type="type",
        app_id="app",
    )
    arrived = consume(channel, queue, auto_ack=True)
    channel.basic_publish("", queue, body, sent)
    wait(channel, lambda: arrived)
    check("properties", vars(arrived[0].properties), vars(sent))
    check("large body intact", arrived[0].body == body, True)
    channel.queue_delete(queue)


def counts(channel: BlockingChannel) -> None:
    queue = declare(channel, "counts")
    channel.confirm_delivery()
    for _ in range(3):
        publish(channel, queue)
    check("purged", channel.queue_purge(queue).method.message_count, 3)
    for _ in range(2):
        publish(channel, queue)
    check("deleted", channel.queue_delete(queue).method.message_count, 2)


def errors(channel: BlockingChannel) -> None:
    queue = declare(channel, "errors")
    missing, private = f"{PREFIX}.missing", f"{PREFIX}.private"
    channel.queue_declare(private, exclusive=True)
    connection = connect()

    def fails(name: str, code: int, act: Callable[[BlockingChannel], object]) -> None:
        doomed = connection.channel()
        try:
            act(doomed)
            # Methods without a reply fail at the next one that has one.
            depth(doomed, queue)
        except exceptions.ChannelClosedByBroker as error:
            check(name, error.reply_code, code)
            print(f"{name} text: {error.reply_text.replace(PREFIX, 'PREFIX')}")
        else:
            check(name, "accepted", code)

    fails("passive declare", 404, lambda c: depth(c, missing))
    fails("inequivalent", 406, lambda c: declare(c, "errors", **{"x-max-length": 1}))
    fails("missing exchange", 404, lambda c: c.basic_publish(missing, "", b"m"))
    fails("unknown delivery tag", 406, lambda c: c.basic_ack(99))
    fails("exclusive queue", 405, lambda c: depth(c, private))
    connection.close()
    channel.queue_delete(queue)


def wrong_password(_: BlockingChannel) -> None:
    credentials: Any = pika.URLParameters(sys.argv[2]).credentials
    result = "accepted"
    try:
        connect(credentials=pika.PlainCredentials(credentials.username, "wrong"))
    # The proxy needs the vhost to find a broker, and so refuses a login one step later.
    except (
        exceptions.ProbableAuthenticationError,
        exceptions.ProbableAccessDeniedError,
    ) as error:
        result = "refused 403" if "(403)" in str(error) else "refused"
    check("wrong password", result, "refused 403")


def heartbeats(_: BlockingChannel) -> None:
    with connect(heartbeat=1) as connection:
        connection.sleep(3)
        check("open after idling", connection.channel().is_open, True)


def scenarios() -> None:
    for scenario in (
        confirms,
        get,
        prefetch,
        transactions,
        cancel,
        direct_reply,
        fan_out,
        content,
        counts,
        errors,
        wrong_password,
        heartbeats,
    ):
        with connect() as connection:
            scenario(connection.channel())


class Failover:
    """Numbered messages, and what became of them."""

    def __init__(self) -> None:
        self.confirmed: set[int] = set()
        self.consumed: Counter[int] = Counter()
        self.errors = 0
        self.last: float | None = None
        self.longest_gap = 0.0

    def fail(self, error: object) -> None:
        self.errors += 1
        print(repr(error), file=sys.stderr)

    def receive(
        self, channel: BlockingChannel, method: Basic.Deliver, _: object, body: bytes
    ) -> None:
        now = time.monotonic()
        self.longest_gap = max(self.longest_gap, now - (self.last or now))
        self.last = now
        self.consumed[int(body)] += 1
        channel.basic_ack(method.delivery_tag or 0)

    def lost(self) -> int:
        return len(self.confirmed - self.consumed.keys())

    def work(self, ended: threading.Event) -> None:
        with connect() as connection:
            publisher, consumer = connection.channel(), connection.channel()
            queue = declare(publisher, "failover", **{"x-queue-type": "classic"})
            publisher.confirm_delivery()
            consumer.basic_qos(prefetch_count=20)
            consumer.add_on_cancel_callback(self.fail)
            consumer.basic_consume(queue, self.receive)
            persistent = BasicProperties(delivery_mode=2)
            for number in itertools.count():
                try:
                    publisher.basic_publish("", queue, str(number), persistent)
                    self.confirmed.add(number)
                except exceptions.NackError as error:
                    self.fail(error)
                if number == 0:
                    wait(consumer, lambda: self.consumed)
                    print("ready", flush=True)
                connection.sleep(0.02)
                if ended.is_set():
                    break
            deadline = time.monotonic() + 60
            while self.lost() and time.monotonic() < deadline:
                connection.process_data_events(0.05)
            # pika does not raise for a channel that is closed while nobody calls it.
            if consumer.is_closed:
                self.fail("the consumer's channel was closed")
            else:
                consumer.close()
            publisher.queue_delete(queue)


def failover() -> None:
    state, ended = Failover(), threading.Event()
    threading.excepthook = lambda raised: state.fail(raised.exc_value)
    # On a thread of its own, since pika waits for a confirm without a time limit.
    worker = threading.Thread(target=state.work, args=[ended], daemon=True)
    worker.start()
    sys.stdin.read()
    ended.set()
    worker.join(90)
    if worker.is_alive():
        state.fail("timed out")
    report = {
        "confirmed": len(state.confirmed),
        "lost": state.lost(),
        "duplicated": state.consumed.total() - len(state.consumed),
        "errors": state.errors,
        "longest_gap_ms": round(state.longest_gap * 1000),
    }
    print(json.dumps(report, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    # Deprecated, but it is what applications use.
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated")
    {"scenarios": scenarios, "failover": failover}[sys.argv[1]]()
