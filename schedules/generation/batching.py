"""How an engine batches its requests, as stretches of passes in which the batch is unchanged."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from schedules.generation.cache import Load, ModelCache


class Stretch(NamedTuple):
    """Passes that give a token to each of the same sequences, or one that also reads prompts."""

    passes: int
    decoding: int  # sequences
    load: Load  # the most that they hold, and what they read in all the passes
    prompt_tokens: int = 0
    # The length of each prompt that the pass reads, with the share of it that it reads.
    prompts: tuple[tuple[int, float], ...] = ()
    started: int = 0  # sequences that get their first token


class Limits(NamedTuple):
    """What bounds a batch."""

    sequences: int
    tokens: int  # in a pass
    cache_bytes: float


def static(cache: ModelCache, prompt_len: int, responses: Sequence[int]) -> Iterator[Stretch]:
    """One batch, padded until its longest response ends, as in transformers' `generate()`."""
    count, now = len(responses), prompt_len + 1
    held = Load(count * cache.of_sequence(prompt_len).held_bytes)
    yield Stretch(1, 0, held, count * prompt_len, ((prompt_len, count),), count)
    while (left := prompt_len + max(responses) - now) > 0:
        load, growth, steady = cache.of_batch([0] * count, now)
        passes = int(min(left, steady))
        yield Stretch(passes, count, _over(passes, load, growth))
        now += passes


@dataclass(eq=False, slots=True)
class _Request:
    prompt: int  # its number
    tokens: int  # so far; for a running request, when it started
    last: int  # its length when it ends
    unread: int | None = None  # tokens that it has yet to prefill, once it has begun to
    evicted_at: int | None = None  # the tokens that the replica had cached by then


class Continuous:
    """Continuous batching, as the scheduler of vLLM 0.36 does it.

    A pass gives each running request a token, and spends the rest of its budget on prompts, in
    order and in chunks. Samples of a prompt share its cache. When the cache is full, the newest
    request is evicted, and later recomputes what has been overwritten.
    """

    def __init__(
        self,
        cache: ModelCache,
        limits: Limits,
        prompt_len: int,
        responses: Sequence[int],
        samples_per_prompt: int,
    ) -> None:
        self._cache, self._limits, self._prompt_len = cache, limits, prompt_len
        self._waiting = deque(
            _Request(number // samples_per_prompt, prompt_len, prompt_len + length)
            for number, length in enumerate(responses)
        )
        self._now = 0  # in passes
        self._cached = 0  # tokens, in all
        self._running: dict[_Request, int] = {}  # oldest first; each is `now - start` tokens long
        self._starts: list[int] = []  # the same starts, in order
        self._ends: list[tuple[int, int, _Request]] = []  # a heap, which evictions leave stale
        self._samples = Counter[int]()  # running, of each prompt that has any
        self._read: set[int] = set()  # prompts

    def __iter__(self) -> Iterator[Stretch]:
        while self._waiting or self._running:
            load, growth, steady = self._cache.of_batch(self._starts, self._now)
            decoding = len(self._running)
            shared = (decoding - len(self._samples)) * self._prompt_len
            load = Load(load.held_bytes - shared * self._cache.shareable_bytes, *load[1:])
            free_bytes = self._limits.cache_bytes - load.held_bytes
            if free_bytes < 0 and decoding > 1:
                self._evict()
                continue
            stretch = self._prefill(load, free_bytes - growth.held_bytes)
            if not stretch:
                passes = min(steady, self._ends[0][0] - self._now)
                if decoding > 1 and growth.held_bytes * passes > free_bytes:
                    passes = min(passes, free_bytes // growth.held_bytes + 1)
                stretch = Stretch(int(passes), decoding, _over(int(passes), load, growth))
            self._now += stretch.passes
            self._cached += stretch.passes * decoding + stretch.prompt_tokens
            self._retire()
            yield stretch

    def _prefill(self, load: Load, free_bytes: float) -> Stretch | None:
        """The pass that admits waiting requests, if there is room for any."""
        decoding, held_bytes, prompts = len(self._running), load.held_bytes, []
        room = budget = self._limits.tokens - decoding
        while self._waiting and room > 0 and len(self._running) < self._limits.sequences:
            request = self._waiting[0]
            shared = self._prompt_len * (request.prompt in self._samples)
            size_bytes = self._cache.of_sequence(request.tokens + 1).held_bytes
            size_bytes -= shared * self._cache.shareable_bytes
            if size_bytes > free_bytes and self._running:
                break
            if request.unread is None:
                request.unread = max(1, self._uncached(request, shared))
            chunk = min(room, request.unread)
            prompts.append((request.tokens, chunk / request.tokens))
            room, request.unread = room - chunk, request.unread - chunk
            if not request.unread:
                free_bytes, held_bytes = free_bytes - size_bytes, held_bytes + size_bytes
                self._start(self._waiting.popleft())
        if not prompts:
            return None
        load, started = load._replace(held_bytes=held_bytes), len(self._running) - decoding
        return Stretch(1, decoding, load, budget - room, tuple(prompts), started)

    def _uncached(self, request: _Request, shared: int) -> int:
        """The tokens of a request that must be computed before it can run."""
        if request.evicted_at is None:
            return 0 if request.prompt in self._read else request.tokens
        return min(request.tokens - shared, self._cached - request.evicted_at)

    def _start(self, request: _Request) -> None:
        start = self._running[request] = self._now - request.tokens
        insort(self._starts, start)
        heappush(self._ends, (start + request.last, id(request), request))
        self._samples[request.prompt] += 1
        self._read.add(request.prompt)

    def _stop(self, request: _Request) -> None:
        self._starts.remove(self._running.pop(request))
        self._samples[request.prompt] -= 1
        if not self._samples[request.prompt]:
            del self._samples[request.prompt]

    def _evict(self) -> None:
        request = next(reversed(self._running))
        tokens = self._now - self._running[request]
        self._waiting.appendleft(_Request(request.prompt, tokens, request.last, None, self._cached))
        self._stop(request)
        self._retire()

    def _retire(self) -> None:
        """Removes the requests that have ended, so that the next to end is atop the heap."""
        ends = self._ends
        while ends and (ends[0][0] <= self._now or ends[0][2] not in self._running):
            if (request := heappop(ends)[2]) in self._running:
                self._stop(request)


def _over(passes: int, load: Load, growth: Load) -> Load:
    """The load of a stretch, from that of its first pass."""
    added = passes * (passes - 1) / 2
    return Load(
        load.held_bytes + (passes - 1) * growth.held_bytes,
        passes * load.read_bytes + added * growth.read_bytes,
        passes * load.flops + added * growth.flops,
    )
