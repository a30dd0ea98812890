import json
import logging
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mwi
from mwi.cli import main
from mwi.dialogue import client, prompts, server
from mwi.dialogue.scenes import DESCRIBED

openai = pytest.importorskip("openai")

KEY, OPENAIS = "local-0123456789", "sk-made-up-0123456789"
ROUTE = '{"thing": "pole", "move": "left"}'
STATE = json.dumps(
    {
        "state": [
            {"name": "pole angle", "value": -0.1},
            {"name": "cart position", "value": "far to the right"},
        ]
    }
)
FINE = '{"paraphrase": "Fine."}'


def completion(content, finish="stop", **more):
    choice = {"message": {"content": content, **more}, "finish_reason": finish}
    return json.dumps({"choices": [choice]}).encode()


class Handler(BaseHTTPRequestHandler):
    """Each request takes the script's next entry: a text, raw bytes, a status, or None to stall."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers, body))
        entry = self.server.script.pop(0)
        if entry is None:
            self.server.done.wait(5)
            return
        content = f"the key {KEY} is refused" if isinstance(entry, int) else entry
        self.send_response(entry if isinstance(entry, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", f"{self.server.url}moved")
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else completion(content))

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.seen, http.done = [], threading.Event()
        http.url = f"http://127.0.0.1:{http.server_port}/v1/"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.done.set()
        http.shutdown()


@pytest.fixture
def secrets(monkeypatch):
    """All that the `openai` client reads from the environment. Each value has "made-up" in it."""
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", OPENAIS if name == "API_KEY" else f"made-up-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gate: made-up\nAuthorization: Bearer made-up")
    monkeypatch.setenv("MWI_API_KEY", f"{KEY}\n")


@pytest.fixture
def local(secrets):
    with serving() as http:
        yield http


def talk(local, script, **options):
    local.script = list(script)
    options = {"base_url": local.url, "router": "words", **options}
    return mwi.talk("lorenz", "I am about to fall over", **options)


def test_the_server_routes_and_designs_but_the_agent_answers(local):
    said = json.dumps({"paraphrase": "I push right,\n\x1b[2Jhappily."})
    turn = talk(local, [f"Sure!\n```json\n{ROUTE}\n```", STATE, said], model="m")
    assert (turn.router, turn.intended, turn.state_from) == ("server", "left", "the server's")
    assert turn.state[0] > 1.5
    assert turn.state[2] == pytest.approx(-0.1)
    assert turn.reply == mwi.talk("lorenz", "hello", state=turn.state, router="words").reply
    assert (turn.notes, turn.paraphrase) == ((), "I push right, [2Jhappily.")
    assert {(path, body["model"]) for path, _, body in local.seen} == {
        ("/v1/chat/completions", "m")
    }
    routing, designing, paraphrasing = (json.dumps(body) for *_, body in local.seen)
    assert ["about to fall over" in x for x in (routing, designing, paraphrasing)] == [1, 1, 0]


def test_each_request_has_a_schema_and_a_limit_and_no_system_message(local):
    talk(local, [ROUTE, STATE, FINE])
    for *_, body in local.seen:
        roles = [message["role"] for message in body["messages"]]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
        assert body["response_format"]["json_schema"]["strict"]
        assert body["max_tokens"] == server.MAX_TOKENS


@pytest.mark.parametrize("task", DESCRIBED)
def test_the_worked_examples_keep_to_their_schemas(task):
    jsonschema = pytest.importorskip("jsonschema")
    for prompt in (prompts.state("x", task), prompts.route("x", [task], forced=False, last=task)):
        validator = jsonschema.Draft202012Validator(prompt.schema)
        assert all(validator.is_valid(json.loads(m["content"])) for m in prompt.messages[1::2])
        assert not validator.is_valid({"state": [{"name": "colour", "value": 1}]})


def test_passing_failures_are_retried(local):
    turn = talk(local, [503, 429, ROUTE, None, STATE, FINE], timeout=0.3)
    assert (turn.notes, turn.paraphrase, len(local.seen)) == ((), "Fine.", 6)


@pytest.mark.parametrize(
    "state",
    [
        "[0, 0, 0, 0]",
        "null",
        '[{"name": "colour", "value": 1}]',
        '[{"name": "pole angle", "value": NaN}]',
        '[{"name": "pole angle", "value": true}]',
        '[{"name": "pole angle", "value": "purple"}]',
        f'[{{"name": "pole angle", "value": {10**400}}}]',
    ],
)
def test_a_bad_state_is_never_used(local, state):
    turn = talk(local, [ROUTE, f'{{"state": {state}}}', FINE])
    assert turn.state_from == "designed from the message"
    assert "not a state of CartPole-v1, so the message was read locally" in turn.notes[0]


def test_a_value_that_no_state_has_is_left_out_and_said(local):
    turn = talk(local, [ROUTE, STATE.replace("-0.1", "9"), FINE])
    assert turn.understood == {"cart position": "far to the right"}
    assert '"pole angle: 9"' in turn.notes[0]


@pytest.mark.parametrize(
    "bad", ['{"thing": "Chess"}', b'{"choices": []}', completion(None), b"<html>", b"[]", ""]
)
def test_malformed_replies_fall_back_with_a_note(local, bad):
    turn = talk(local, [bad, STATE, bad])
    assert (turn.router, turn.task, turn.paraphrase) == ("words", "CartPole-v1", None)
    assert len(turn.notes) == 2


@pytest.mark.parametrize("finish", ["length", "content_filter"])
def test_a_reply_that_was_cut_off_is_no_answer(local, finish):
    turn = talk(local, [completion(text, finish) for text in (ROUTE, STATE, FINE)])
    assert (turn.router, turn.paraphrase) == ("words", None)
    assert turn.state_from == "designed from the message"
    assert ["cut off" in note for note in turn.notes] == [True] * 3


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("", "</think>"),
        ("<reasoning>", "</reasoning>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<|channel|>analysis<|message|>", "<|end|><|channel|>final<|message|>"),
        ("Let me think. ", "\nAnswer: "),
    ],
)
def test_reasoning_and_its_drafts_are_left_out(local, opening, closing):
    thought = f'{opening}Perhaps {{"thing": null, "state": [], "paraphrase": "Hm."}}. No.{closing}'
    turn = talk(local, [thought + text for text in (ROUTE, STATE, FINE)])
    assert (turn.intended, turn.state_from, turn.paraphrase) == ("left", "the server's", "Fine.")


@pytest.mark.parametrize(
    "thought",
    [
        f"<think>Perhaps {FINE}",
        f"<think>{FINE}</think>",
        completion("", reasoning_content=FINE),
        [{"type": "thinking", "thinking": FINE}],
        '{"paraphrase": "<think>Hm.</think> Fine."}',
    ],
)
def test_reasoning_is_never_taken_for_the_answer(local, thought):
    parts = [{"type": "thinking", "thinking": "{}"}, {"type": "text", "text": STATE}]
    turn = talk(local, [ROUTE, parts, thought])
    assert (turn.state_from, turn.paraphrase) == ("the server's", None)


def test_the_server_may_find_that_nothing_fits(local):
    assert talk(local, ['{"thing": null}']).kind == "small talk"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([401], "HTTP 401; check MWI_API_KEY"),
        ([500] * 3, "HTTP 500"),
        ([None] * 3, "timed out"),
        ([307], "a redirect is not followed"),
    ],
)
def test_a_failure_is_one_line_without_the_key(local, script, message, capsys, caplog):
    local.script = list(script)
    with caplog.at_level(logging.INFO), pytest.raises(SystemExit, match="2"):
        main(["talk", "lorenz", "help", "--base-url", local.url, "--timeout", "0.2"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert KEY not in line + caplog.text
    assert len(local.seen) == len(script)


@pytest.mark.parametrize(("key", "shown"), [(KEY, "It is [key]"), ("i", f"It is {KEY}")])
def test_an_echoed_key_is_hidden_and_a_short_one_spoils_nothing(local, monkeypatch, key, shown):
    monkeypatch.setenv("MWI_API_KEY", key)
    assert talk(local, [ROUTE, STATE, f'{{"paraphrase": "It is {KEY}"}}']).paraphrase == shown


@pytest.mark.parametrize(("key", "sent"), [(KEY, f"Bearer {KEY}"), ("", None)])
def test_another_server_gets_its_own_key_and_nothing_of_openais(local, monkeypatch, key, sent):
    monkeypatch.setenv("MWI_API_KEY", key)
    talk(local, [ROUTE, STATE, FINE])
    assert [headers["Authorization"] for _, headers, _ in local.seen] == [sent] * 3
    assert not any("made-up" in f"{path}{headers}{body}" for path, headers, body in local.seen)


def test_the_client_left_to_itself_would_send_them(local):
    local.script = [FINE]
    with openai.OpenAI(base_url=local.url) as plain:
        plain.chat.completions.create(model="m", messages=[])
    assert "made-up" in str(local.seen[0][1])


def test_a_password_and_a_query_in_the_address_reach_that_server(local):
    talk(local, [ROUTE, STATE, FINE], base_url=local.url.replace("//", "//a:b@") + "?version=1")
    path, headers, _ = local.seen[0]
    assert (path, headers["Authorization"]) == ("/v1/chat/completions?version=1", "Basic YTpi")


@pytest.fixture
def sent(secrets, monkeypatch):
    """The requests that would have left the machine. None does."""
    requests, http = [], sys.modules[openai.DefaultHttpxClient.__base__.__module__.split(".")[0]]

    def record(transport, request):
        requests.append(request)
        return http.Response(200, json=json.loads(completion(FINE)))

    monkeypatch.setattr(http.HTTPTransport, "handle_request", record)
    return requests


@pytest.mark.parametrize("host", ["api.openai.com", "API.OpenAI.com:443", "eu.api.openai.com"])
def test_openai_gets_its_key_whatever_the_environment_names_as_its_address(sent, monkeypatch, host):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://other.example/v1")
    assert server.Server(f"https://{host}/v1", "m", 1).paraphrase("Good.") == "Fine."
    (request,) = sent
    assert request.url.host.endswith("api.openai.com")
    assert request.headers["Authorization"] == f"Bearer {OPENAIS}"
    assert request.headers["OpenAI-Organization"] == "made-up-ORG_ID"
    assert KEY not in str(request.headers.raw)
    assert "max_completion_tokens" in json.loads(request.content)


@pytest.mark.parametrize(
    "url",
    [
        "http://api.openai.com/v1",
        "https://api.openai.com:8443/v1",
        "https://api.openai.com.other.example/v1",
        "https://api.openai.com@other.example/v1",
        "https://api.openai.com:443@other.example/v1",
        "https://notapi.openai.com/v1",
        "https://api-openai.com/v1",
        "https://other.example/api.openai.com/v1",
        "https://other.example/v1?https://api.openai.com/",
    ],
)
def test_a_look_alike_address_gets_nothing_of_openais(sent, monkeypatch, url):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    server.Server(url, "m", 1).paraphrase("Good.")
    assert not client.is_openai(url)
    assert "made-up" not in str(sent[0].headers.raw)


def test_a_proxy_sees_no_key_and_no_loopback_request(local, monkeypatch):
    with serving() as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1/"))
        monkeypatch.setenv("MWI_API_KEY", "")
        talk(local, [ROUTE, STATE, FINE])
        assert (len(local.seen), proxy.seen) == (3, [])

        monkeypatch.setattr(client, "_is_loopback", lambda host: False)
        proxy.script = [ROUTE, STATE, FINE]
        talk(local, [])
        assert len(proxy.seen) == 3
        monkeypatch.setenv("MWI_API_KEY", KEY)
        talk(local, [ROUTE, STATE, FINE])
        assert (len(local.seen), len(proxy.seen)) == (6, 3)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[llm\]"):
        mwi.talk("lorenz", "help", base_url="http://localhost:8000/v1")


@pytest.mark.slow
@pytest.mark.skipif("MWI_TEST_SERVER" not in os.environ, reason="MWI_TEST_SERVER names no server")
def test_a_real_server_routes_and_designs_with_no_fallback():
    options = {"base_url": os.environ["MWI_TEST_SERVER"], "timeout": 600, "router": "words"}
    turn = mwi.talk("weimann2004", "the cart is far to the left", **options)
    assert (turn.router, turn.task, turn.state_from) == ("server", "CartPole-v1", "the server's")
    assert not [note for note in turn.notes if "The server's reply" in note]
    assert turn.paraphrase
    assert turn.state[0] < -1
