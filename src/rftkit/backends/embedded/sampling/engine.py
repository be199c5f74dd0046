"""Continuous batching: one thread owns the model and advances every generation by a token."""

import logging
import math
import queue
import random
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from rftkit.backends.embedded.cpu.threads import CpuThreads
from rftkit.backends.embedded.model.devices import is_fault, is_out_of_memory, release_memory
from rftkit.backends.embedded.model.limits import MAX_NUM_SEQS
from rftkit.backends.embedded.model.runner import Context, Decoder
from rftkit.backends.embedded.sampling.distribution import Distribution, LogProbs
from rftkit.backends.serving.sampler import Matcher
from rftkit.chat.formats import BadRequest

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(eq=False)
class Generation:
    """One reply being sampled. `done` gives the finish reason; cancelling it stops the work."""

    context: Context
    distribution: Distribution
    max_tokens: int
    random: random.Random
    stops: Callable[[list[int]], bool]
    matcher: Matcher | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: Future[Literal["stop", "length"]] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self._draw_uniform()

    def next_distribution(self) -> Distribution:
        if self.matcher is None:
            return self.distribution
        return self.distribution._replace(allowed=self.matcher.compute_bitmask())

    def add(self, token: int, logprob: float) -> None:
        self.context.tokens.append(token)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self._draw_uniform()
        if self.matcher and not self.matcher.consume_token(token):
            self.fail(BadRequest(f"The schema cannot be enforced: {self.matcher.get_error()}"))
        elif (stopped := self.stops(self.tokens)) or len(self.tokens) >= self.max_tokens:
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.done.set_result("stop" if stopped else "length")

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.done.set_exception(error)

    def _draw_uniform(self) -> None:
        """The next token's random number. It is kept, so that a retried token is the same."""
        self.uniform = self.random.random() if self.distribution.temperature else None


class Engine:
    """Samples on a thread of its own, which runs jobs, such as an update, between two tokens."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = CpuThreads(threads)
        self._inbox: queue.SimpleQueue[Generation | Callable[[], None] | None] = queue.SimpleQueue()
        self._unfinished: list[Generation] = []
        self._max_num_seqs = MAX_NUM_SEQS
        self.fault: Future[Exception] = Future()
        """Set if the device fails while sampling, after which nothing on it can be trusted."""
        self._thread = threading.Thread(target=self._run, name="rftkit-engine", daemon=True)
        self._thread.start()

    def serve(self, decoder: Decoder, select_policy: Callable[[int], None]) -> None:
        self._decoder, self._select_policy = decoder, select_policy

    def reset_cache_if_idle(self) -> None:
        """Drop a cache that a job has made obsolete: reusing its slots saves memory."""
        if not self._unfinished:
            self._decoder.reset_cache()

    def generate(self, generation: Generation) -> None:
        self._inbox.put(generation)

    def call(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:  # the caller's to handle
                    future.set_exception(error)

        self._inbox.put(job)
        return future

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not self._unfinished or not self._inbox.empty():
                item = self._inbox.get()
                if item is None:
                    return
                if isinstance(item, Generation):
                    self._unfinished.append(item)
                else:
                    self.threads.adjust()
                    item()
            self.threads.adjust()
            self._step()

    def _step(self) -> None:
        running = self._unfinished[: self._max_num_seqs]
        smaller = 0
        try:
            with torch.inference_mode():
                running = running[: self._decoder.admit([g.context for g in running])]
                by_policy = defaultdict(list)
                for generation in running:
                    by_policy[generation.context.step].append(generation)
                for step, generations in by_policy.items():
                    self._select_policy(step)
                    self._sample(generations)
        except Exception as error:  # the callers' to handle
            self._decoder.reset_cache()  # it may be half written
            if is_fault(error) and not self.fault.done():
                self.fault.set_result(error)
            if not (smaller := is_out_of_memory(error) and self._decoder.shrink()):
                for generation in running:
                    generation.fail(error)
        if smaller:
            logger.warning("Sampling ran out of memory. Trying passes of %d tokens.", smaller)
            self._max_num_seqs = min(self._max_num_seqs, smaller)
            release_memory()
        self._release_finished()

    def _sample(self, generations: list[Generation]) -> None:
        logits, rows = self._decoder.next_logits([g.context for g in generations])
        distributions = [generation.next_distribution() for generation in generations]
        logprobs = LogProbs(logits, list(zip(rows, distributions, strict=True)))
        drawn = logprobs.draw([generation.uniform for generation in generations])
        scores, tokens = logprobs.of(drawn).tolist(), drawn.tolist()
        if not math.isfinite(sum(scores)):
            raise FloatingPointError("the model's output is not a number")
        for generation, token, score in zip(generations, tokens, scores, strict=True):
            generation.add(token, score)

    def _release_finished(self) -> None:
        for generation in [g for g in self._unfinished if g.done.done()]:
            self._unfinished.remove(generation)
            self._decoder.release(generation.context)
