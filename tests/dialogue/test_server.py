import json
import logging
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mwi
from mwi.cli import main
from mwi.dialogue import frames, server

KEY = "sk-test-0123456789"
ROUTE, STATE = '{"task": "CartPole-v1", "move": "left"}', '{"state": [0, 0, -0.1, -0.5]}'


class Handler(BaseHTTPRequestHandler):
    """Each request takes the script's next entry: a text, raw bytes, a status, or None to stall."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        entry = self.server.script.pop(0)
        if entry is None:
            self.server.done.wait(5)
            return
        content = f"the key {KEY} is refused" if isinstance(entry, int) else entry
        if isinstance(content, str | list):
            content = json.dumps({"choices": [{"message": {"content": content}}]}).encode()
        self.send_response(entry if isinstance(entry, int) else 200)
        self.send_header("Retry-After", getattr(self.server, "retry_after", "0"))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setenv(server.KEY_VARIABLE, f"{KEY}\n")
    monkeypatch.setattr(server, "_FIRST_WAIT", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.seen, http.done, http.url = (
            [],
            threading.Event(),
            f"http://127.0.0.1:{http.server_port}/v1/",
        )
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.done.set()
        http.shutdown()


def talk(local, script, **options):
    local.script = script
    return mwi.talk(
        "lorenz", "I am about to fall over", base_url=local.url, router="words", **options
    )


def test_the_server_routes_and_designs_but_the_agent_answers(local):
    turn = talk(
        local, [f"Sure!\n```json\n{ROUTE}\n```", STATE, "I push right,\n\x1b[2Jhappily."], model="m"
    )
    assert (turn.router, turn.intended, turn.state_from) == ("server", "left", "the server's")
    assert turn.reply == mwi.talk("lorenz", "hello", state=[0, 0, -0.1, -0.5], router="words").reply
    assert (frames.parse(turn.reply).move, turn.paraphrase) == ("left", "I push right, [2Jhappily.")
    assert {(path, key, body["model"]) for path, key, body in local.seen} == {
        ("/v1/chat/completions", f"Bearer {KEY}", "m")
    }
    assert "fall over" not in json.dumps(local.seen[2][2])


def test_passing_failures_are_retried(local):
    turn = talk(local, [503, 429, ROUTE, b"<html>", None, STATE, "Fine."], timeout=0.5)
    assert (turn.notes, turn.paraphrase, len(local.seen)) == ((), "Fine.", 7)


@pytest.mark.parametrize(
    "state",
    [
        "[0, 0, 0]",
        "[0, 0, 9, 0]",
        "[0, 0, NaN, 0]",
        '[0, 0, "0", 0]',
        "null",
        f"[{10**400}, 0, 0, 0]",
    ],
)
def test_a_bad_state_is_never_padded_or_used(local, state):
    turn = talk(local, [ROUTE, *[f'{{"state": {state}}}'] * 3, "Fine."])
    assert "scripted" in turn.state_from
    assert "not a state of 4 numbers within bounds" in turn.notes[0]


def test_malformed_replies_fall_back_with_a_note(local):
    routes = [
        '{"task": "Chess"}',
        b'{"choices": []}',
        b'{"choices": [{"message": {"content": null}}]}',
    ]
    turn = talk(local, [*routes, STATE, "", b"[]", b" " * 1_100_000])
    assert (turn.router, turn.task, turn.paraphrase) == ("words", "CartPole-v1", None)
    assert len(turn.notes) == 2


def test_the_server_may_find_that_nothing_fits(local):
    assert talk(local, ['{"task": null}']).kind == "small talk"


@pytest.mark.parametrize(
    ("script", "message"),
    [([401], "HTTP 401; check OPENAI_API_KEY"), ([500] * 3, "HTTP 500"), ([None] * 3, "timed out")],
)
def test_a_failure_is_one_line_without_the_key(local, script, message, capsys, caplog):
    local.script = list(script)
    with caplog.at_level(logging.DEBUG), pytest.raises(SystemExit, match="2"):
        main(["talk", "lorenz", "help", "--base-url", local.url, "--timeout", "0.3"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert KEY not in line + caplog.text
    assert len(local.seen) == len(script)


def test_a_key_that_the_server_echoes_is_hidden(local):
    assert talk(local, [ROUTE, STATE, f"Your key is {KEY}"]).paraphrase == "Your key is [key]"


def test_thoughts_and_content_lists_are_read_and_a_short_key_spoils_nothing(local, monkeypatch):
    monkeypatch.setenv(server.KEY_VARIABLE, "e")
    parts = [{"type": "thinking", "thinking": "{}"}, {"type": "text", "text": STATE}]
    turn = talk(local, [f'<think>{{"task": null}}?</think>{ROUTE}', parts, "Hm.</think> Fine."])
    assert (turn.intended, turn.state_from, turn.paraphrase) == ("left", "the server's", "Fine.")


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured_in_both_forms(local, monkeypatch, as_date):
    waits = []
    monkeypatch.setattr(server.time, "sleep", waits.append)
    local.retry_after = formatdate(time.time() + 30, usegmt=True) if as_date else "30"
    talk(local, [429, ROUTE, STATE, "Fine."])
    assert 25 < max(waits) <= 30
    local.retry_after = "3600"
    with pytest.raises(ConnectionError, match="3,600 s"):
        talk(local, [429])


def test_a_loopback_address_never_goes_through_a_proxy(local, monkeypatch):
    """The stand-in is the proxy too, which would be asked for a whole URL and not for a path."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", local.url.removesuffix("/v1/"))
    talk(local, [ROUTE, STATE, "Fine."])
    assert {path for path, _, _ in local.seen} == {"/v1/chat/completions"}
