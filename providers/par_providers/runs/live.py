"""What hosts tell each other of runs, by signal: who is watching, live events, input, and that a log has news.

Every host listens on one topic, and a run's followers also on the run's own. Only a watched run publishes there: in
batches of numbered events, each with the length of its stored log. Followers read that far and no further, so the
log does not overtake the live events. A stretch is one host's holding of a run, from lease to release.
"""

import asyncio
import contextvars
import json
import math
import time
from base64 import b64encode
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, partial
from itertools import islice
from typing import Annotated, Any
from weakref import WeakValueDictionary

from pydantic import Field, TypeAdapter, ValidationError

from par_host import Context, File, Image, ParError, RunEvent, RunMessage, SignalService, new_id
from par_providers.runs.active import MAX_SHOWN, Key, Run, Shown, key_of, logger

_TOPIC = "runs"
_BATCH_SECONDS = 0.02
_MAX_FILE_BYTES = 10 * 2**20  # In base64, this stays below what signals hold back for one host.
_SEND_SECONDS = 10
_SILENCE = 10
"""After so many poll intervals without a signal, followers read the store. They renew their watch twice as often."""
_REMEMBERED = 10_000
"""A host remembers of so many messages whether it took them."""
_FROM_STEP = -1
Said = dict[str, Any]


@dataclass(eq=False)
class Follower:
    feed: "_Feed"
    events: deque[Shown] = field(default_factory=lambda: deque(maxlen=MAX_SHOWN))
    news: asyncio.Event = field(default_factory=asyncio.Event)
    must_look: bool = True
    """Whether the store may have more than the live events tell of."""


@dataclass(eq=False)
class _Feed:
    """The followers of one run in this host. They share one subscription, and one timer."""

    key: Key
    followers: set[Follower] = field(default_factory=set)
    through: int | None = None
    """While a holder elsewhere is heard: the length of the log up to which its live events have come."""
    expected: dict[str, float] = field(default_factory=dict)
    """For each stretch, the number of its next live event."""
    step: deque[Shown] = field(default_factory=lambda: deque(maxlen=MAX_SHOWN))
    """What came from elsewhere in the current step, for a follower who joins late."""
    task: "asyncio.Task[None] | None" = None
    is_subscribed: bool = False
    timer: asyncio.TimerHandle | None = None

    def tell(self, shown: Shown | None = None, *, look: bool = True) -> None:
        for follower in self.followers:
            if shown:
                follower.events.append(shown)
            follower.must_look |= look
            follower.news.set()


@dataclass(eq=False)
class _Stretch:
    run: Run
    id: str = field(default_factory=partial(new_id, "at"))
    sent: int | None = None
    """How many of the run's events are published. None begins with the current step."""
    resend_from: float = math.inf
    has_news: bool = False
    task: "asyncio.Task[None] | None" = None


class Live:
    """`tell` has a held run read its inbox, and `interval` gives the seconds between polls."""

    def __init__(
        self, ctx: Context, held: dict[Key, Run], tell: Callable[[Run], Awaitable[None]], interval: Callable[[], float]
    ) -> None:
        signals = ctx.signals
        self.signals: SignalService | None = signals if signals and signals.available else None
        self._sessions, self._held, self._tell, self._interval = ctx.sessions, held, tell, interval
        self._host = new_id("host")
        self._feeds: dict[Key, _Feed] = {}
        self._watched: dict[Key, float] = {}
        """Until when some other host follows each run."""
        self._stretches: dict[Key, _Stretch] = {}
        self._verdicts: dict[tuple[str, str], bool] = {}
        """By stretch and message, whether it was taken."""
        self._answers: dict[str, asyncio.Future[Any]] = {}
        self._senders: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Task[None] | None = None
        self._soon: asyncio.TimerHandle | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._listening = asyncio.Event()
        self._failure: ParError | None = None

    def listen(self) -> None:
        if self.signals and not self._listener:
            self._listener = self._spawn(self._subscribe(_TOPIC, self._hear, self._greet))

    def listen_soon(self) -> None:
        """This keeps the opening of the transport out of the way of a host's first model call."""
        if self.signals and not (self._listener or self._soon):
            self._soon = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.listen)

    async def close(self) -> None:
        self.signals = None
        self.wake_followers()
        if self._soon:
            self._soon.cancel()
        while tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(tasks, timeout=1)  # A store's client may swallow a cancellation.

    # The followers' side.

    @contextmanager
    def following(self, key: Key) -> Iterator[Follower]:
        feed = self._feeds.setdefault(key, _Feed(key))
        feed.followers.add(follower := Follower(feed))
        if run := self._held.get(key):
            run.listener = self._show
        follower.events.extend(run.shown if run else feed.step)
        try:
            yield follower
        finally:
            feed.followers.remove(follower)
            if not feed.followers:
                del self._feeds[key]
                for pending in feed.task, feed.timer:
                    if pending:
                        pending.cancel()

    async def wait(self, follower: Follower) -> None:
        """Returns once there may be something new to show."""
        feed = follower.feed
        if self.signals and not (feed.task or feed.key in self._held or follower.news.is_set()):
            self.listen()
            hear, begin = partial(self._hear_batch, feed), partial(self._watch, feed)
            feed.task = self._spawn(self._subscribe(_topic_of(feed.key), hear, begin))
        if not feed.timer:
            self._look_after(feed, 1)
        await follower.news.wait()

    def wake_followers(self) -> None:
        for feed in self._feeds.values():
            feed.tell()

    def _look_after(self, feed: _Feed, intervals: float) -> None:
        """Signals may be lost, so followers read the store when none has come, though ever more rarely."""

        def look() -> None:
            feed.through = None
            feed.tell()
            is_told = feed.is_subscribed and feed.key not in self._held
            self._look_after(feed, min(5 * intervals, _SILENCE) if is_told else 1)

        if feed.timer:
            feed.timer.cancel()
        if feed.followers:
            feed.timer = asyncio.get_running_loop().call_later(intervals * self._interval(), look)

    def _look_soon(self, feed: _Feed) -> None:
        """The run may have been let go by a host that had not yet heard of these followers."""
        soon = asyncio.get_running_loop().time() + self._interval() / 2
        if feed.is_subscribed and feed.through is None and not (feed.timer and feed.timer.when() < soon):
            self._look_after(feed, 1 / 2)

    def _watch(self, feed: _Feed) -> None:
        feed.is_subscribed = True
        self._ask([feed], _FROM_STEP)
        self._look_soon(feed)
        self._renewal = self._renewal or self._spawn(self._renew())
        _event_adapter()  # It takes a while to build, which the first delta should not wait for.

    async def _renew(self) -> None:
        while self._feeds:
            await asyncio.sleep(_SILENCE / 2 * self._interval())
            self._ask(list(self._feeds.values()))
        self._renewal = None

    def _ask(self, feeds: list[_Feed], resend_from: float | None = None) -> None:
        if keys := [feed.key for feed in feeds if feed.is_subscribed]:
            seconds = 1 + 1.5 * _SILENCE * self._interval()
            self._publish(_TOPIC, type="watch", keys=keys, seconds=seconds, resend_from=resend_from)

    def _hear_batch(self, feed: _Feed, batch: Said) -> None:
        if stretch := batch.get("stretch"):
            if feed.expected.get(stretch) == math.inf:
                return
            is_whole = self._take_events(feed, batch)
            if not batch["is_last"]:
                through = feed.through or 0
                feed.through = max(through, batch["seq"] if is_whole else 0)
                feed.tell(look=feed.through > through)
                self._look_after(feed, _SILENCE)
                return
            feed.expected[stretch] = math.inf
        if batch.get("seq", math.inf) >= (feed.through or 0):  # Otherwise it is late, and the run has a new holder.
            feed.through = None
        feed.tell()

    def _take_events(self, feed: _Feed, batch: Said) -> bool:
        """Pass on the events that are new. False if some before them were missed, which are then asked for."""
        first, events = batch["first"], batch["events"]
        start = feed.expected.get(batch["stretch"], _FROM_STEP if first else 0)
        if start < batch["oldest"]:
            start = batch["step"]
        if start < first:
            self._ask([feed], start)
            feed.expected[batch["stretch"]] = start
            return False
        for seq, data in events[int(start - first) :]:
            with suppress(ValidationError):  # The set of events is open.
                shown = seq, _event_adapter().validate_python(data)
                if shown[1].type == "step_started":
                    feed.step.clear()
                feed.step.append(shown)
                feed.tell(shown, look=False)
        feed.expected[batch["stretch"]] = max(start, first + len(events))
        return True

    # The holder's side.

    def attach(self, key: Key, run: Run) -> None:
        """This host has begun to hold the run."""
        if key in self._stretches:
            self._end_stretch(key)
        if feed := self._feeds.get(key):
            feed.through = None
            feed.step.clear()
        if feed or self._is_watched(key):
            run.listener = self._show
        if self._is_watched(key):
            self._stretch(key, run).sent = 0

    def announce(self, key: Key, *, after_run: bool = False) -> None:
        """Tell the followers that the lease was let go, and that the log has news.

        A host that is not listening cannot know of followers. It tells them anyway of a cancel or a wake.
        """
        if feed := self._feeds.get(key):
            feed.through = None
            feed.tell()
        if key in self._held or (key in self._stretches and self._end_stretch(key)):
            return
        if self._is_watched(key) or not (after_run or self._listening.is_set()):
            self._publish(_topic_of(key))

    def knock(self, key: Key) -> None:
        """Tell whoever holds the run to read its inbox."""
        self._publish(_TOPIC, type="knock", key=key)

    def _stretch(self, key: Key, run: Run) -> _Stretch:
        return self._stretches.get(key) or self._stretches.setdefault(key, _Stretch(run))

    def _end_stretch(self, key: Key) -> bool:
        stretch = self._stretches.pop(key)
        if stretch.task:
            stretch.task.cancel()
        if is_watched := self._is_watched(key):
            self._publish(_topic_of(key), **_next_batch(stretch), is_last=True)
        return is_watched

    def _show(self, run: Run, shown: Shown | None) -> None:
        if feed := self._feeds.get(key := key_of(run.session.header)):
            feed.tell(shown)
        if self._is_watched(key):
            if self._held.get(key) is run:
                self._send_soon(key, self._stretch(key, run))
        elif not feed:
            run.listener = None

    def _send_soon(self, key: Key, stretch: _Stretch) -> None:
        async def send() -> None:
            try:
                while stretch.has_news:
                    stretch.has_news, batch = False, _next_batch(stretch)
                    await self._sessions.flush(stretch.run.session)  # Followers read the log from the store.
                    self._publish(_topic_of(key), **batch, is_last=False)
                    stretch.sent = batch["first"] + len(batch["events"])
                    await asyncio.sleep(_BATCH_SECONDS)
            except ParError:
                pass  # The run meets the same failure, or has ended and is about to be announced.
            finally:
                stretch.task = None

        stretch.has_news = True
        stretch.task = stretch.task or self._spawn(send())

    def _note_watch(self, key: Key, seconds: float, resend_from: int | None) -> None:
        now = time.monotonic()
        self._watched[key] = max(self._watched.pop(key, 0), now + seconds)
        while self._watched[oldest := next(iter(self._watched))] < now:
            del self._watched[oldest]
        if run := self._held.get(key):  # Even an empty batch tells followers that they have missed nothing.
            run.listener, stretch = self._show, self._stretch(key, run)
            if resend_from is not None:
                stretch.resend_from = min(stretch.resend_from, run.step_begins if resend_from < 0 else resend_from)
            self._send_soon(key, stretch)

    def _is_watched(self, key: Key) -> bool:
        return key in self._watched and self._watched[key] > time.monotonic()

    # Input.

    def accept(self, run: Run, message: RunMessage, turn: int | None) -> bool:
        name = self._stretch(key_of(run.session.header), run).id, message.id
        if name not in self._verdicts:
            if run.messages is None or (turn is not None and turn != getattr(run.session.turn, "start", None)):
                return False
            run.messages.append(message)
            self._remember(name, True)
        return self._verdicts[name]

    async def send(self, key: Key, message: RunMessage, turn: int | None, rests: Callable[[], Awaitable[bool]]) -> bool:
        """Whether a holder took the message.

        It is addressed to one stretch, and goes to another only once that one's host has said that it never took it.
        So it is taken once at most, whatever happens to the signals.
        """
        self.listen()
        files = [part for part in message.input if isinstance(part, File)]
        size = sum(file.size for file in files)
        if size > _MAX_FILE_BYTES:
            cause = f"A turn that runs in another process takes at most {_MAX_FILE_BYTES // 2**20} MB of files at once."
            raise ParError(cause, code="file_too_large", remedy="Send them as a new turn.")
        try:
            async with asyncio.timeout(_SEND_SECONDS), self._senders.setdefault(key, asyncio.Lock()):  # In order.
                for file in files:  # Under the lock, or a later message could overtake a slow read.
                    await file.read()
                while not (run := self._held.get(key)):
                    if holder := await self._request(0.2, type="who", key=key):
                        said, seconds = {"type": "message", "key": key, "to": holder, "turn": turn}, 0.2 + size / 2**22
                        while not (verdict := await self._request(seconds, **said, message=message)):
                            seconds = min(1.5 * seconds, 1 + size / 2**22)
                        if verdict != "gone":
                            return bool(verdict == "taken")
                    elif await rests():
                        return False
                return self.accept(run, message, turn)
        except TimeoutError:
            remedy = "Its process may have died. Look in its log for the input; then resume it, or start a worker."
            cause = f"No host has answered for the run {key[1]!r}."
            raise ParError(cause, category="timeout", retryable=True, remedy=remedy) from None

    async def _request(self, seconds: float, **said: Any) -> Any:
        """The answer, or None if there was none in time."""
        self._answers[id := new_id("ask")] = answer = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(seconds):
                await self._listening.wait()
                self._publish(_TOPIC, id=id, **said)
                return await answer
        except TimeoutError:
            if self._failure and not self._listening.is_set():
                raise self._failure from None
            return None
        finally:
            del self._answers[id]

    def _judge(self, key: Key, said: Said) -> str:
        """A verdict stands, so that a late copy of a message that was refused is not taken after all."""
        given = said["message"]
        message = RunMessage(given["kind"], [*map(_part, given["input"])], given["id"], given.get("request", {}))
        name, run, stretch = (said["to"][1], message.id), self._held.get(key), self._stretches.get(key)
        if name not in self._verdicts:
            if not (run and stretch and stretch.id == name[0]):
                return "gone"
            self._remember(name, self.accept(run, message, said["turn"]))
        return "taken" if self._verdicts[name] else "refused"

    def _remember(self, name: tuple[str, str], is_taken: bool) -> None:
        self._verdicts[name] = is_taken
        if len(self._verdicts) > _REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]

    # The topic of all hosts.

    def _greet(self) -> None:
        self._listening.set()
        self._publish(_TOPIC, type="hello")

    def _hear(self, said: Said) -> None:
        key: Key = tuple(said.get("key", ()))
        match said["type"], self._held.get(key):
            case "hello", _:  # The new host may hold or take up a run that is followed here.
                self._ask(list(self._feeds.values()))
                for feed in self._feeds.values():
                    self._look_soon(feed)
            case "watch", _:
                for each in said["keys"]:
                    self._note_watch(tuple(each), said["seconds"], said["resend_from"])
            case "knock", Run() as run:
                self._spawn(self._told(run))
            case "who", Run() as run:
                self._publish(_TOPIC, type="answer", id=said["id"], answer=[self._host, self._stretch(key, run).id])
            case "message", _ if said["to"][0] == self._host:
                self._publish(_TOPIC, type="answer", id=said["id"], answer=self._judge(key, said))
            case "answer", _ if (answer := self._answers.get(said["id"])) and not answer.done():
                answer.set_result(said["answer"])

    async def _told(self, run: Run) -> None:
        with suppress(ParError):  # The next listing finds the request again.
            await self._tell(run)

    async def _subscribe(self, topic: str, hear: Callable[[Said], None], begin: Callable[[], None]) -> None:
        while self.signals:
            try:
                async with self.signals.subscribe(topic) as messages:
                    begin()
                    async for data in messages:
                        with suppress(ValueError, LookupError, TypeError):  # It may be from another release.
                            if (said := json.loads(data))["host"] != self._host:
                                hear(said)
            except ParError as error:
                if not self._failure:
                    logger.warning("Signals cannot be received, so runs are followed by polling: %s", error)
                self._failure = error
            await asyncio.sleep(_SILENCE * self._interval())

    def _publish(self, topic: str, **said: Any) -> None:
        if self.signals:
            with suppress(ValueError):  # What JSON cannot hold is lost like any signal.
                text = json.dumps({"host": self._host, **said}, default=_plain, skipkeys=True)
                self.signals.publish(topic, text.encode())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work, name="par-signals", context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        return task


def _next_batch(stretch: _Stretch) -> Said:
    """The events that are unsent or were asked for again. `step` is the one at which a newcomer can begin."""
    run = stretch.run
    oldest = run.emitted - len(run.shown)
    step = max(run.step_begins, oldest)
    first = int(max(min(step if stretch.sent is None else stretch.sent, stretch.resend_from), oldest))
    stretch.resend_from = math.inf
    events = list(islice(reversed(run.shown), run.emitted - first))[::-1]
    return {
        "stretch": stretch.id,
        "seq": run.session.seq,
        "oldest": oldest,
        "step": step,
        "first": first,
        "events": events,
    }


def _part(said: Any) -> str | Image | File:
    if isinstance(said, str):
        return said
    return Image(said["url"]) if "url" in said else File.from_base64(said["data"], said["media_type"], said["name"])


def _plain(value: Any) -> Any:
    if isinstance(value, File):
        return {"data": b64encode(value.data).decode(), "media_type": value.media_type, "name": value.name}
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return dict(value) if isinstance(value, Mapping) else str(value)


def _topic_of(key: Key) -> str:
    return f"run/{json.dumps(key)}"


@cache
def _event_adapter() -> TypeAdapter[Any]:
    shape: Any = Annotated[RunEvent, Field(discriminator="type")]
    return TypeAdapter(shape)
