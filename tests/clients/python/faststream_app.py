"""A FastStream subscriber with a publisher. Its command and output are described in ../main.rs."""

import asyncio

from faststream import FastStream
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

from handler import QUEUE, RESULTS, URL, job_seconds

# With no prefetch it would take every job at once, and be done before an alarm.
broker = RabbitBroker(URL, default_channel=Channel(prefetch_count=10))


@broker.subscriber(RabbitQueue(QUEUE, durable=True))
@broker.publisher(RESULTS)
async def bill(body: str) -> str:
    print("got", body)
    await asyncio.sleep(job_seconds())
    return body


if __name__ == "__main__":
    asyncio.run(FastStream(broker).run())
