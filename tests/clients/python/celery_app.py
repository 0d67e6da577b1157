"""A plain Celery app. Its commands and output are described in ../main.rs."""

import sys

from celery import Celery
from celery.exceptions import Reject

from handler import QUEUE, URL, handle

app = Celery(broker=URL)
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_default_queue=QUEUE,
    worker_prefetch_multiplier=10,
    worker_redirect_stdouts=False,
)


@app.task(name="job")
def job(body: str) -> None:
    try:
        handle(body)
    except ValueError as error:
        raise Reject(str(error), requeue=True) from error


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "send":
        for argument in arguments:
            job.delay(argument)
    else:
        app.worker_main(["--quiet", "worker", "--concurrency=1", "--without-mingle"])
