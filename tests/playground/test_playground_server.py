"""The server answers its own page, and nothing else."""

import json
import signal
import subprocess
import sys
from http.client import HTTPConnection
from itertools import count
from threading import Event

import pytest

from simulator.playground import answers
from simulator.playground import server as serving
from simulator.playground.answers import offered

REQUEST = json.dumps({"lesson": "zero"})


def fetch(port, path, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection.getresponse()


def last_message(port, body=REQUEST, **headers):
    return json.loads(fetch(port, "/run", body, **headers).readlines()[-1])


def test_it_answers_on_the_loopback_address_under_both_of_its_names(server):
    assert server.socket.getsockname()[0] == "127.0.0.1"
    for host in (f"127.0.0.1:{server.port}", f"localhost:{server.port}"):
        assert "answer" in last_message(server.port, Host=host, Origin=f"http://{host}")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.invalid:{port}"},
        {"Host": "localhost.example.invalid:{port}"},
        {"Host": "127.0.0.1"},
        {"Origin": "http://example.invalid"},
        {"Origin": "http://127.0.0.1:{port}0"},
        {"Origin": "null"},
    ],
)
def test_other_hosts_and_origins_are_refused(server, headers):
    headers = {name: text.format(port=server.port) for name, text in headers.items()}
    assert fetch(server.port, "/playground.js", **headers).status == 403
    assert fetch(server.port, "/run", REQUEST, **headers).status == 403


def test_a_path_never_names_a_file(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("name: mine")
    for path in ("/mine.yaml", f"/{tmp_path}/mine.yaml", "/../server.py", "/index.html"):
        assert fetch(server.port, path).status == 404


def test_a_request_that_cannot_be_read_is_refused(server):
    for body in (b"{", b"\xff", b"[" * 4000):
        assert last_message(server.port, body)["problems"][0]["cause"] == "this is not a request"
    assert fetch(server.port, "/run", b"", **{"Content-Length": "5000"}).status == 400


def test_closing_a_request_stops_its_run(server, monkeypatch):
    stopped = Event()

    def endless(setup, progress, engine):
        try:
            for _ in count():
                progress("replaying", 0.5)
                stopped.wait(0.01)
        finally:
            stopped.set()

    monkeypatch.setattr(answers, "simulate", endless)
    reply = fetch(server.port, "/run", REQUEST)
    assert any(json.loads(line)["progress"]["done"] == 0.5 for line in reply)
    reply.close()
    assert stopped.wait(60)


def test_a_busy_port_is_refused_if_it_was_asked_for_and_else_passed_over(server, cli, monkeypatch):
    status, out, err = cli("explore", "--port", server.port, "--no-browser")
    assert (status, out) == (2, "")
    assert err.startswith(f"--port: port {server.port} is in use\n  fix: ")
    monkeypatch.setattr(serving, "DEFAULT_PORT", server.port)
    with serving.listening(server.lessons, "zero", None) as other:
        assert other.port != server.port


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--port", "70000"], "there is no port 70000"),
        (["zero", "--set", "parallel.zero=3"], "cannot be overridden"),
        (["buble"], "did you mean bubbles?"),
        (["classroom-1f1b", "--set", "parallel.pp=3"], "does not divide"),
    ],
)
def test_bad_arguments_get_one_message(cli, arguments, message):
    status, out, err = cli("explore", *arguments, "--no-browser")
    assert (status, out) == (2, "")
    assert message in err


def test_the_command_prints_its_address_and_ends_cleanly_on_ctrl_c():
    arguments = ["classroom-1f1b", "--set", "batch.global=16", "--port=0", "--no-browser", "--json"]
    command = [sys.executable, "-m", "simulator", "explore", *arguments]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            lines = [process.stdout.readline()]
            while lines[-1] not in ("}\n", ""):
                lines.append(process.stdout.readline())
            port = json.loads("".join(lines))["port"]
            assert last_message(port, '{"lesson": "scenario"}')["answer"]["step_time_s"] == 0.057
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "\nThe playground has stopped.\n")
    assert process.returncode == 130


def test_a_scenario_is_served_with_the_keys_that_are_set_and_varied():
    straggler = {"kind": "straggler", "rank": 1, "slowdown": 2}
    lessons, name = offered("classroom-1f1b", {"batch.global": 4}, {"faults": [None, [straggler]]})
    assert "“classroom-1f1b with batch.global=4”" in lessons[name].look_for
    (control,) = lessons[name].controls
    sent = [lessons[name].overrides({"faults": text})["faults"] for text in control.options]
    assert sent == [None, [straggler]]
