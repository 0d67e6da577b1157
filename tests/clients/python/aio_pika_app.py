"""A plain aio-pika app. Its commands and output are described in ../main.rs."""

import asyncio
import contextlib
import itertools
import signal
import sys

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection
from aio_pika.exceptions import AMQPError, ChannelInvalidStateError

from handler import PADDING, QUEUE, URL, handle


async def send(connection: AbstractConnection, bodies: list[str]) -> None:
    channel = await connection.channel()
    for body in bodies:
        await channel.default_exchange.publish(aio_pika.Message(body.encode()), QUEUE)


async def work(connection: AbstractConnection) -> None:
    channel = await connection.channel()
    await channel.set_qos(prefetch_count=10)
    queue = await channel.get_queue(QUEUE)
    busy, stopping = asyncio.Lock(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)

    async def consume() -> None:
        async with queue.iterator() as messages:
            async for message in messages:
                with contextlib.suppress(ValueError):
                    async with busy, message.process(requeue=True):
                        await asyncio.to_thread(handle, message.body.decode())

    async with asyncio.TaskGroup() as tasks:
        consumer = tasks.create_task(consume())
        await stopping.wait()
        async with busy:
            consumer.cancel()


async def flood(connection: AbstractConnection, confirms: bool) -> None:
    channel: AbstractChannel | None = None
    for number in itertools.count():
        await asyncio.sleep(0.01)
        step = "open"
        try:
            if channel is None or channel.is_closed:
                channel = await connection.channel(publisher_confirms=confirms)
                channel.close_callbacks.add(lambda _, error: print(f"closed {error!r}"))
            step = "publish"
            await channel.default_exchange.publish(aio_pika.Message(f"{number} {PADDING}".encode()), QUEUE)
            print("sent", number)
        except (AMQPError, ChannelInvalidStateError) as error:
            print(f"{step}-failed {error!r}")


async def main(command: str, *arguments: str) -> None:
    async with await aio_pika.connect(URL) as connection:
        if command == "send":
            await send(connection, list(arguments))
        elif command == "work":
            await work(connection)
        else:
            await flood(connection, arguments == ("confirms",))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
