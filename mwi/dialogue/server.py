"""An OpenAI-compatible server, which may route, propose a state and paraphrase. It never acts."""

from __future__ import annotations

import ipaddress
import json
import math
import os
import re
import time
from collections.abc import Callable, Collection
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import httpx
import numpy as np
from jaxtyping import Float32

from mwi.dialogue.cards import CARDS
from mwi.dialogue.routing import Route
from mwi.dialogue.states import Bank

KEY_VARIABLE = "OPENAI_API_KEY"

_ATTEMPTS = 3
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0
_SHORTEST_SECRET = 12
_WORTH_RETRYING = (408, 409, 429)
_MAX_REPLY_BYTES = 1_000_000
_MAX_PARAPHRASE = 500

T = TypeVar("T")


class MalformedError(ValueError):
    """The server answered, and never with what was asked for."""


class Server:
    def __init__(self, base_url: str, model: str, timeout: float) -> None:
        try:
            url = httpx.URL(base_url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(
                "the base URL must be an http or https one, as http://localhost:8000/v1"
            )
        if not 0 < timeout < math.inf:
            raise ValueError(f"the time-out is {timeout}; it must be a positive number of seconds")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ValueError(f"{KEY_VARIABLE} holds a space or a character that no key has")
        self._url = url.copy_with(path=f"{url.path.rstrip('/')}/chat/completions")
        self._name = f"the server at {url.netloc.decode()}"  # a password or a query may be secret
        self._model, self._timeout = model, timeout

    def route(self, message: str, tasks: Collection[str], *, forced: bool) -> Route:
        games = {
            task: {"about": card.about, "moves": {name: m.does for name, m in card.moves.items()}}
            for task, card in CARDS.items()
            if task in tasks
        }
        prompt = (
            f"These are games and their moves: {json.dumps(games)}. Pick the game that best fits "
            'the user\'s message. Answer in JSON alone: {"task": ..., "move": ...}. The move is '
            "null unless the message asks for one."
        )
        if not forced:
            prompt += " The task is null if none fits."

        def read(text: str) -> Route:
            found = _json(text)
            task, move = found["task"], found.get("move")
            if task is None and not forced:
                return Route(None, None, None, "server")
            if move not in (None, *games[task]["moves"]):
                raise ValueError
            return Route(task, move, None, "server")

        return self._ask(prompt, message, read, "a task and a move from the list")

    def state(self, task: str, aim: str, bank: Bank) -> Float32[np.ndarray, " n"]:
        """Of the right length and within the task's bounds. It is never cut or padded."""
        card, (low, high) = CARDS[task], bank.bounds
        usual = zip(card.fields, bank.visited.min(0), bank.visited.max(0), strict=True)
        fields = "; ".join(f"{name}, usually {a:.2g} to {b:.2g}" for name, a, b in usual)
        prompt = (
            f"The game: {card.about}. Its state is {len(low)} numbers: "
            f"{fields}. Design a state in which a good player would do as the user says. "
            'Answer in JSON alone: {"state": [...]}.'
        )

        def read(text: str) -> Float32[np.ndarray, " n"]:
            numbers = _json(text)["state"]
            if len(numbers) != len(low) or not all(type(x) in (int, float) for x in numbers):
                raise ValueError
            state = np.array(numbers, dtype=float)
            if not ((low <= state) & (state <= high)).all():
                raise ValueError
            return state.astype(np.float32)

        return self._ask(prompt, aim, read, f"a state of {len(low)} numbers within bounds")

    def paraphrase(self, reply: str) -> str:
        def read(text: str) -> str:
            shown = "".join(c for c in " ".join(text.split()) if c.isprintable())
            if not 0 < len(shown) <= _MAX_PARAPHRASE:
                raise ValueError
            return shown

        prompt = (
            "Say the user's sentence in other words, with the same action and mood. Add nothing."
        )
        return self._ask(prompt, reply, read, "a short paraphrase")

    def _ask(self, system: str, user: str, read: Callable[[str], T], wanted: str) -> T:
        """No text of the server's goes into an error: servers quote the key that they refuse."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        for attempt in range(_ATTEMPTS):
            wait = _FIRST_WAIT * 2**attempt
            failure: Exception
            try:
                response, body = self._post({"model": self._model, "messages": messages})
                if response.is_success:
                    text = _said(json.loads(body)["choices"][0]["message"]["content"])
                    # A local server takes any key, and one such as "x" is in most replies.
                    secret = len(self._key) >= _SHORTEST_SECRET
                    return read(text.replace(self._key, "[key]") if secret else text)
            except httpx.TimeoutException:
                failure = TimeoutError(f"{self._name} timed out after {self._timeout:g} s")
            except httpx.HTTPError as error:
                failure = ConnectionError(f"cannot reach {self._name}: {type(error).__name__}")
            except (
                ArithmeticError,
                AttributeError,
                LookupError,
                RecursionError,
                TypeError,
                ValueError,
            ):
                failure, wait = MalformedError(f"The server's replies were not {wanted}"), 0
            else:
                code = response.status_code
                hint = f"; check {KEY_VARIABLE}" if code in (401, 403) else ""
                if code in (400, 404):
                    hint = "; check the base URL and the model"
                failure = ConnectionError(f"{self._name} answered with HTTP {code}{hint}")
                if code < 500 and code not in _WORTH_RETRYING:
                    break
                wait = _seconds(response.headers.get("retry-after", ""), wait)
                if wait > _LONGEST_WAIT:
                    raise ConnectionError(f"{failure}, and asks to be left for {wait:,.0f} s")
            if attempt + 1 < _ATTEMPTS:
                time.sleep(wait)
        raise failure

    def _post(self, request: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        deadline, body = time.monotonic() + self._timeout, b""
        options: dict[str, Any] = {"json": request, "headers": headers, "timeout": self._timeout}
        # A client with a transport of its own takes no proxy from the environment.
        direct = httpx.HTTPTransport() if _is_loopback(self._url.host) else None
        with (
            httpx.Client(transport=direct) as client,
            client.stream("POST", self._url, **options) as response,
        ):
            for chunk in response.iter_bytes() if response.is_success else ():
                body += chunk
                if len(body) > _MAX_REPLY_BYTES:
                    raise ValueError
                if time.monotonic() > deadline:  # httpx times each read, not their sum
                    raise httpx.ReadTimeout("")
        return response, body


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _seconds(retry_after: str, otherwise: float) -> float:
    """The header holds a number of seconds, or a date."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return otherwise if date is None else max(mktime_tz(date) - time.time(), 0)


def _said(content: Any) -> str:
    """Without a reasoning model's thoughts, whose opening tag may have been in its prompt."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
    return content.rpartition("</think>")[2].partition("<think>")[0]


def _json(text: str) -> dict[str, Any]:
    """The first object in it: models wrap theirs in prose and in fences."""
    return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
