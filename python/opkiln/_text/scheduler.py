"""Continuous batching: jobs join and leave the batch at each step.

It has no thread of its own. Of the threads that wait for a job, one drives the steps for all, so a
lone caller pays for no handover, and Ctrl-C reaches it.

On a GPU it runs a step ahead. It launches the model on tokens that are still being picked there,
and only then waits for those, so the GPU has work while the host does its own. The sampler's
launch comes last, when each job has had its previous token.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch

from opkiln._models.caches import Feed, Pool, Sequence
from opkiln._models.decoder import GRID, CacheFull
from opkiln._text.jobs import Job
from opkiln._text.sampling import Choices, HeldLogits, pick_tokens

_WORTH_SHARING = 16  # Tokens.

_Plan = list[tuple[Job, Feed]]


class _Picking(NamedTuple):
    rows: dict[Job, int]  # Of the choices.
    choices: Choices | HeldLogits
    start: float  # Of their step.


class Scheduler:
    """Jobs start in the order in which they came. When the pool is full, the newest gives up its
    pages and waits, and what the pool has forgotten of it is then computed again. So it does when
    the GPU is full, if the pool has a limit; in one with none, no job waits, and they fail.
    """

    def __init__(self, pool: Pool, max_sequences: int, step_tokens: int) -> None:
        """``step_tokens`` of prompts make a step, or about a quarter while any job decodes."""
        self.max_sequences = pool.max_sequences or max_sequences
        self.steps = self.preemptions = self.used_tokens = 0
        self.pool = pool  # Others may use it while there is no job.
        self._step_tokens = step_tokens
        # Jobs that join or leave. It takes no lock, as the garbage collector may end a stream.
        self._inbox = collections.deque[tuple[Job, bool]]()
        self._changed = threading.Condition()
        self._driver: object = None
        # The rest is the driver's alone. Both are oldest first.
        self._waiting = collections.OrderedDict[Job, None]()
        self._running: dict[Job, Sequence] = {}
        self._is_full = False  # Until a job leaves.
        self._picking: _Picking | None = None
        self._last_accepted = 0.0
        self._turn = 0  # Unlike steps, it also counts those that only accept tokens.

    @contextlib.contextmanager
    def serving(self, jobs: Collection[Job]) -> Iterator[None]:
        """Queues the jobs. Those that are unfinished at the end are dropped."""
        try:
            self._inbox.extend([(job, True) for job in jobs])
            yield
        finally:
            self._inbox.extend([(job, False) for job in jobs if not job.is_done])
            self.wait(lambda: True)

    def run(self, jobs: Collection[Job]) -> None:
        """Finishes the jobs, or raises the first one's error."""
        with self.serving(jobs):
            for job in jobs:
                self.wait(lambda job=job: job.is_done)  # type: ignore[misc]
                if job.error is not None:
                    raise job.error

    def wait(self, is_ready: Callable[[], bool]) -> None:
        """Until that holds, it drives, or sleeps while another thread does."""
        me = object()
        try:
            with self._changed:
                while self._driver is not None and not is_ready():
                    self._changed.wait()
                self._driver = self._driver or me
            while self._driver is me and not is_ready():
                self._step()
                with self._changed:
                    self._changed.notify_all()
        finally:
            if self._driver is me:
                self._stop_driving()

    def advance(self) -> bool:
        """Waits for one step. False if there is no job."""
        turn = self._turn
        self.wait(lambda: self._turn > turn or not (self._running or self._waiting or self._inbox))
        return self._turn > turn

    def counts(self) -> tuple[int, int]:
        """Of the jobs that are in the batch, and of those that wait."""
        return len(self._running), len(self._waiting) + sum(it for _, it in self._inbox.copy())

    def _stop_driving(self) -> None:
        with self._changed:
            try:
                self._read_inbox()
                self.used_tokens = self.pool.used_tokens
            finally:
                self._driver = None
                self._changed.notify_all()

    def _read_inbox(self) -> None:
        while self._inbox:
            job, joins = self._inbox[0]
            if joins:
                self._waiting[job] = None
            else:
                self._remove(job)
            self._inbox.popleft()

    def _remove(self, job: Job) -> None:
        self._waiting.pop(job, None)
        if job in self._running:
            self._close(job)
            self._is_full = False

    def _put_back(self, job: Job) -> None:
        self._waiting[job] = None
        self._waiting.move_to_end(job, last=False)
        self._close(job)

    def _close(self, job: Job) -> None:
        if self._picking is not None:
            self._picking.rows.pop(job, None)  # If it comes back, it draws that token again.
        self.pool.close(self._running.pop(job))

    def _preempt(self, is_new: bool = False) -> Job:
        newest = next(reversed(self._running))
        self.preemptions += not is_new
        self._put_back(newest)
        self._is_full = True
        return newest

    def _fail(self, job: Job, error: Exception) -> None:
        job.error, job.is_done = error, True
        self._remove(job)

    def _step(self) -> None:
        start = time.perf_counter()
        try:
            self._read_inbox()
            try:
                self._compute(self._plan(), start)
            except CacheFull:
                if not self._make_way():
                    raise
        except Exception as error:
            for job in list(self._running or self._waiting):
                self._fail(job, error)
        except BaseException:
            # Ctrl-C is for the driver. The others' jobs start again from what the pool has.
            for job in reversed(list(self._running)):
                (self._remove if job.is_done else self._put_back)(job)
            raise
        self._turn += 1

    def _compute(self, plan: _Plan, start: float) -> None:
        if not plan:
            self._accept_tokens()
            return
        feeds, ahead = [feed for _, feed in plan], {job for job, feed in plan if feed.is_ahead}
        choices = self._picking.choices.on_device if self._picking and ahead else None
        logits = self.pool.step(feeds, choices, not any(job.reads_logits for job, _ in plan))
        self.steps += 1
        self._accept_tokens(ahead)
        self._hand_out(plan, logits, start)
        if not self.pool.runs_ahead:
            self._accept_tokens()

    def _make_way(self) -> bool:
        """Frees pages after the device has run out of memory, unless it needs all that are held."""
        if self._picking is not None:
            self._accept_tokens()  # Jobs may end.
        elif not self.pool.forget():
            if self.pool.max_tokens is None or len(self._running) == 1:
                return False
            if not self._evict_paused():
                self._preempt()
        return True

    def _plan(self) -> _Plan:
        plan: _Plan = []
        prompts: list[Job] = []
        picking = {} if self._picking is None else self._picking.rows
        for job, sequence in list(self._running.items()):
            if job.is_paused or job not in self._running:
                continue
            if job in picking:
                if job.may_go_on() and (ahead := self.pool.feed_ahead(sequence, picking[job])):
                    plan.append((job, ahead))
            elif not self._reserve(job):
                continue
            elif len(sequence.tokens) == len(job.text) - 1:
                plan.append((job, self.pool.feed(sequence, job.text)))
            else:
                prompts.append(job)
        if not (prompts or self._waiting):
            return plan
        budget = max(self._step_tokens // 4, 2 * GRID) if plan else self._step_tokens
        if not (self._is_full and (plan or prompts or picking)):
            self._admit(prompts, budget)
        # Each gets a share, so that a long one holds up no short one. The oldest gets the rest.
        spare = budget - sum(map(self._least_share, prompts))
        for job in prompts:
            sequence, least = self._running[job], self._least_share(job)
            most, last = least + max(spare, 0), len(job.text) - job.scored
            if last > GRID:  # Logits take far more memory than their tokens.
                most = min(most, job.scored + GRID - len(sequence.tokens))
            feed = self.pool.feed(sequence, job.text, most, last)
            spare -= len(feed.tokens) - least
            plan.append((job, feed))
        return plan

    def _least_share(self, job: Job) -> int:
        return min(len(job.text) - len(self._running[job].tokens), GRID)

    def _admit(self, prompts: list[Job], budget: int) -> None:
        """Adds waiting jobs to ``prompts``, while their least shares are within the budget."""
        budget -= sum(map(self._least_share, prompts))
        while budget > 0:
            job = next((it for it in self._waiting if not it.is_paused), None)
            if job is None or any(self._will_share(job, other) for other in prompts):
                return
            if len(self._running) == self.max_sequences and not self._evict_paused():
                return
            self._running[job] = sequence = job.open(self.pool)
            del self._waiting[job]
            if not self._reserve(job, is_new=True):
                return
            job.begin(sequence)
            prompts.append(job)
            budget -= self._least_share(job)

    def _will_share(self, job: Job, other: Job) -> bool:
        """Whether the other is about to compute some of its text, which is worth waiting for."""
        end = len(self._running[other].tokens) + _WORTH_SHARING
        return end <= job.scored and job.text[:end] == other.text[:end]

    def _reserve(self, job: Job, is_new: bool = False) -> bool:
        """Takes pages for its whole text, from paused jobs and then from newer ones."""
        while not self.pool.reserve(self._running[job], len(job.text)):
            if self._evict_paused():
                continue
            if len(self._running) == 1:
                self._fail(job, MemoryError(f"the cache has no room for {len(job.text)} tokens"))
                return False
            if self._preempt(is_new) is job:
                return False
        return True

    def _evict_paused(self) -> bool:
        paused = next((it for it in self._running if it.is_paused), None)
        if paused is not None:
            self._put_back(paused)
        return paused is not None

    def _hand_out(self, plan: _Plan, logits: torch.Tensor, start: float) -> None:
        drawing, samplers, rows, end = [], [], [], 0
        for job, feed in plan:
            end += feed.last
            if feed.last and job.reads_logits and not job.is_done:
                self._give(job, job.read, logits[end - feed.last : end])
            if job.sampler and not job.is_done and len(feed.sequence.tokens) == len(job.text):
                drawing.append(job)
                samplers.append(job.sampler)
                rows.append(end - 1)
        if drawing:
            if len(rows) < end:
                logits = logits[torch.tensor(rows).to(logits.device, non_blocking=True)]
            choices = pick_tokens(samplers, logits)
            self._picking = _Picking({job: at for at, job in enumerate(drawing)}, choices, start)

    def _accept_tokens(self, ahead: Collection[Job] = ()) -> None:
        """Those of the last pick. The jobs that are ``ahead`` have theirs in the cache already."""
        if (picking := self._picking) is None:
            return
        choices, now = picking.choices.tolist(), time.perf_counter()
        seconds = now - max(picking.start, self._last_accepted)
        self._picking, self._last_accepted = None, now
        for job, row in picking.rows.items():
            token, draws = choices[row]
            if job in ahead and token >= 0:
                self._running[job].tokens.append(token)
            self._give(job, job.accept, token, draws, seconds)

    def _give(self, job: Job, method: Callable[..., None], *arguments: object) -> None:
        """A fault here is that job's alone."""
        try:
            method(*arguments)
        except Exception as error:
            self._fail(job, error)
        except BaseException:
            self._fail(job, RuntimeError("the thread that computed this answer was interrupted"))
            raise
        if job.is_done:
            self._remove(job)
