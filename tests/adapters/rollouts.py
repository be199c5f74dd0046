"""Short ways to run code in a rollout."""

import asyncio
import inspect

from rftkit import rft_handler


async def run(harness, handler, live=None):
    """The handler's result and its trajectory, from the real runtime."""
    live = live or await harness.open()
    runtime = harness.runtime
    metadata = {"jobArn": runtime.job_arn, "rolloutId": live.wire_id, "endpoint": runtime.url}
    result = await asyncio.to_thread(rft_handler(handler), {"metadata": metadata})
    result = await result if inspect.isawaitable(result) else result
    return result, harness.store.trajectory(live.id)


def in_rollout(service, function, **arguments):
    """What `function` returns in a rollout of the stand-in for SageMaker."""
    return rft_handler(lambda payload: {"value": function(**arguments)})(service.payload())["value"]
