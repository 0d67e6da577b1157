"""A nameko service whose handler dispatches an event. Its command and output are described in ../main.rs."""

# ruff: noqa: E402
import eventlet

# As `nameko run` does, before anything else is imported.
eventlet.monkey_patch()

import logging
import time

from kombu import Connection, Queue
from nameko.events import EventDispatcher
from nameko.messaging import consume
from nameko.runners import ServiceRunner
from nameko.standalone.events import get_event_exchange

from handler import QUEUE, RESULTS, URL, job_seconds

CONFIG = {"AMQP_URI": URL}


class Billing:
    name = "billing"
    dispatch = EventDispatcher()

    @consume(Queue(QUEUE))  # type: ignore[untyped-decorator]
    def bill(self, body: str) -> None:
        print("got", body)
        time.sleep(job_seconds())
        self.dispatch("billed", body)


def subscribe_to_results() -> None:
    """Stands in for the service that would handle the events."""
    with Connection(URL) as connection:
        exchange = get_event_exchange(Billing.name, CONFIG)
        Queue(RESULTS, exchange, routing_key="billed").declare(channel=connection.channel())


if __name__ == "__main__":
    logging.basicConfig()
    subscribe_to_results()
    runner = ServiceRunner(CONFIG)
    runner.add_service(Billing)
    runner.start()
    runner.wait()
