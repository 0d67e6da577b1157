"""A taskiq worker with its retry middleware. Its command and output are described in ../main.rs."""

import asyncio

from taskiq import SimpleRetryMiddleware
from taskiq.api import run_receiver_task
from taskiq_aio_pika import AioPikaBroker, Queue

from handler import QUEUE, URL, job_seconds

broker = AioPikaBroker(URL, task_queues=[Queue(name=QUEUE)]).with_middlewares(SimpleRetryMiddleware())
failed_once: set[str] = set()


@broker.task(task_name="bill", retry_on_error=True)
async def bill(body: str) -> None:
    if body not in failed_once:
        failed_once.add(body)
        print("got", body)
        await asyncio.sleep(job_seconds())
        raise ConnectionError(body)
    print("done", body)


if __name__ == "__main__":
    asyncio.run(run_receiver_task(broker, run_startup=True))
