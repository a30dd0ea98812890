"""An OpenAI-compatible server, which may route, design a state and paraphrase. It never acts."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar
from urllib.parse import urlsplit

from mwi.dialogue import client, prompts
from mwi.dialogue.cards import CARDS
from mwi.dialogue.quantities import Wish
from mwi.dialogue.reading import Reading
from mwi.dialogue.routing import Route
from mwi.dialogue.scenes import scene

MAX_TOKENS = 1024
"""Of one reply, with any reasoning before it."""

_SHORTEST_SECRET = 12
_MAX_PARAPHRASE = 500
_ADVICE = {
    400: "check the model, and that the server takes JSON schemas",
    404: "check the base URL and the model",
}

T = TypeVar("T")


class MalformedError(ValueError):
    """The server answered, and not with what was asked for."""


class Server:
    def __init__(self, base_url: str, model: str, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the time-out is {timeout}; it must be a positive number of seconds")
        self._client = client.connect(base_url, timeout)
        self._url, self._model, self._timeout = base_url, model, timeout
        # A password or a query in the address may be secret.
        self._name = f"the server at {urlsplit(base_url).netloc.rpartition('@')[2]}"

    def route(
        self, message: str, tasks: Collection[str], *, forced: bool, last: str | None = None
    ) -> Route:
        def read(answer: Any) -> Route:
            if answer["thing"] is None and not forced:
                return Route(None, None, None, "server")
            (task,) = (task for task in tasks if answer["thing"] in CARDS[task].things)
            move = answer.get("move")
            # The schema lists the moves of all the tasks, so the move may be another task's.
            return Route(task, move if move in CARDS[task].moves else None, None, "server")

        prompt = prompts.route(message, tasks, forced=forced, last=last)
        return self._ask(prompt, read, "a task from the list")

    def read(self, message: str, task: str) -> Reading:
        """The server's design of the state, as wishes: so the state is always a possible one."""

        def read(answer: Any) -> Reading:
            if not isinstance(items := answer["state"], list):
                raise ValueError
            wishes: dict[str, Wish] = {}
            for item in items:
                choices, value = scene(task).quantities[item["name"]].choices(), item["value"]
                is_number = type(value) in (int, float) and math.isfinite(value)
                wish = Wish(number=float(value)) if is_number else choices[value]
                wishes.setdefault(item["name"], wish)
            return Reading(wishes, [] if wishes else [message])

        return self._ask(prompts.state(message, task), read, f"a state of {task}")

    def paraphrase(self, reply: str) -> str:
        def read(answer: Any) -> str:
            text = answer["paraphrase"]
            # A local server takes any key, and one such as "x" is in most replies.
            if len(key := client.key(self._url)) >= _SHORTEST_SECRET:
                text = text.replace(key, "[key]")
            shown = "".join(c for c in " ".join(text.split()) if c.isprintable())
            if not 0 < len(shown) <= _MAX_PARAPHRASE or re.search(r"<\S+>|\[/\w+\]", shown):
                raise ValueError
            return shown

        return self._ask(prompts.paraphrase(reply), read, "a short paraphrase")

    def _ask(self, prompt: prompts.Prompt, read: Callable[[Any], T], wanted: str) -> T:
        """No text of the server's goes into an error: servers quote the key that they refuse."""
        import openai

        # OpenAI's newer models refuse the older name, and some other servers ignore the newer.
        limit = "max_completion_tokens" if client.is_openai(self._url) else "max_tokens"
        request: dict[str, Any] = {
            "model": self._model,
            "messages": prompt.messages,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": prompt.name, "strict": True, "schema": prompt.schema},
            },
            limit: MAX_TOKENS,
        }
        try:
            choice = self._client.chat.completions.create(**request).choices[0]
            if choice.finish_reason in (None, "stop", "eos", "eos_token", "end_turn"):
                return read(_answer(choice.message.content))
        except openai.APITimeoutError:
            raise TimeoutError(f"{self._name} timed out after {self._timeout:g} s") from None
        except openai.APIConnectionError as error:
            cause = type(error.__cause__).__name__
            raise ConnectionError(f"cannot reach {self._name}: {cause}") from None
        except openai.APIStatusError as error:
            raise ConnectionError(self._refusal(error.status_code)) from None
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
            openai.APIError,
        ):
            raise MalformedError(f"The server's reply was not {wanted}") from None
        raise MalformedError(f"The server's reply was cut off before it gave {wanted}")

    def _refusal(self, code: int) -> str:
        advice = _ADVICE.get(code)
        if code in (401, 403):
            advice = f"check {client.key_variable(self._url)}"
        elif 300 <= code < 400:
            advice = "a redirect is not followed, so give the final address as the base URL"
        return f"{self._name} answered with HTTP {code}{f'; {advice}' if advice else ''}"


def _answer(content: Any) -> dict[str, Any]:
    """The JSON object that ends a reply.

    Reasoning comes before the answer, so this leaves it out however it is marked, with any draft
    that is in it. A reply whose reasoning is opened and never closed has no answer.
    """
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type", "text") == "text")
    text = content.strip().removesuffix("```").rstrip()
    opened = re.match(r"[<\[◁]([\w:]+)[>\]▷]", text)
    if opened and f"/{opened[1]}" not in text:
        raise ValueError
    for start in [match.start() for match in re.finditer(r'\{\s*"', text)][:-50:-1]:
        try:
            return json.loads(text[start:])
        except ValueError:
            continue
    raise ValueError
