"""The engine as the chat route's sampler."""

import asyncio
import logging
import random
from collections.abc import Callable

from rftkit.backends.embedded.model.devices import is_out_of_memory
from rftkit.backends.embedded.model.limits import MEMORY_ADVICE
from rftkit.backends.embedded.model.runner import Context
from rftkit.backends.embedded.sampling.distribution import Distribution
from rftkit.backends.embedded.sampling.engine import Engine, Generation
from rftkit.backends.serving.sampler import Drawn, Job, SamplingFailed
from rftkit.chat.formats import BadRequest

logger = logging.getLogger(__name__)


class EngineSampler:
    """`step_of` gives the policy step of a model name, if it has one."""

    def __init__(self, engine: Engine, step_of: Callable[[str], int | None], seed: int) -> None:
        self._engine, self._step_of, self._seed = engine, step_of, seed
        self._random = random.Random(seed)

    async def draw(self, job: Job) -> Drawn:
        step = self._step_of(job.model)
        if step is None:
            raise SamplingFailed(404, f"The model `{job.model}` does not exist.")
        if job.top_logprobs:
            raise BadRequest("The embedded backend cannot honour `top_logprobs`. Remove it.")
        # A stream of its own makes a reply independent of what else is in the batch.
        seed = f"{self._seed}/{job.key}" if job.key else job.seed
        generation = Generation(
            Context(list(job.prompt), step),
            Distribution(job.temperature, job.top_p),
            job.max_tokens,
            random.Random(self._random.getrandbits(64) if seed is None else seed),
            job.stops,
            job.matcher,
        )
        self._engine.generate(generation)
        try:
            await asyncio.wrap_future(generation.done)
        except BadRequest:
            raise
        except Exception as error:  # the engine lives on, so the caller should hear why
            if is_out_of_memory(error):
                raise SamplingFailed(500, f"Sampling ran out of memory. {MEMORY_ADVICE}") from None
            logger.exception("Sampling failed")
            raise SamplingFailed(500, f"Sampling failed: {error}") from None
        return Drawn(generation.tokens, generation.logprobs)
