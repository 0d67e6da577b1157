"""A plain pika app. Its commands and output are described in ../main.rs."""

import itertools
import signal
import sys
import threading
import time

import pika
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import AMQPChannelError

from handler import PADDING, QUEUE, URL, handle


def send(connection: pika.BlockingConnection, bodies: list[str]) -> None:
    channel = connection.channel()
    channel.confirm_delivery()
    for body in bodies:
        channel.basic_publish("", QUEUE, body.encode())


def work(connection: pika.BlockingConnection) -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    channel = connection.channel()
    channel.basic_qos(prefetch_count=10)
    for method, _, body in channel.consume(QUEUE, inactivity_timeout=0.1):
        if method and method.delivery_tag and body:
            try:
                handle(body.decode())
            except ValueError:
                channel.basic_nack(method.delivery_tag)
            else:
                channel.basic_ack(method.delivery_tag)
        if stopping.is_set():
            break
    channel.cancel()


def flood(connection: pika.BlockingConnection, confirms: bool) -> None:
    channel: BlockingChannel | None = None
    for number in itertools.count():
        time.sleep(0.01)
        step = "open"
        try:
            if channel is None or channel.is_closed:
                channel = connection.channel()
                if confirms:
                    channel.confirm_delivery()
            step = "publish"
            channel.basic_publish("", QUEUE, f"{number} {PADDING}".encode())
            print("sent", number)
        except AMQPChannelError as error:
            print(f"{step}-failed {error!r}")


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    with pika.BlockingConnection(pika.URLParameters(URL)) as broker:
        if command == "send":
            send(broker, arguments)
        elif command == "work":
            work(broker)
        else:
            flood(broker, arguments == ["confirms"])
