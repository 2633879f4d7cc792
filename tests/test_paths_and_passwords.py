"""`~` in every path that a user gives, and passwords in URLs."""

import shutil
import sys
from pathlib import Path

import pytest
from saved_runs import save
from workloads import checkpoint, words

import trainmark
from trainmark.core.secrets import redact, redact_text
from trainmark.training.models import user_model

PASSWORDS = ["p@ss", "a@b@c", "a:b", "a/b+c", "a@b/c", "a?b#c", "[ab]", "a%40b", "a'b\"c", "a b", "ä", "ab."]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    yield home
    assert not list(tmp_path.rglob("~*"))


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("user", ["me", "", "me@example.org"])
@pytest.mark.parametrize("host", ["127.0.0.1:9/x", "[::1]:9", "store"])
def test_a_password_is_redacted_whole(user, password, host):
    text = "cannot reach 'http://{0}:{1}@{2}', nor s3://{0}:{1}@{2}: refused"
    redacted = text.format(user, "[redacted]", host).replace("me@example.org:", "")
    assert redact_text(text.format(user, password, host), []) == redact_text(redacted, []) == redacted


def test_what_is_no_password_stays():
    text = "http://[::1]:9000/a@b, s3://bucket/a:b@c and http://[::1]:9: ask me@example.org"
    assert redact_text(text, []) == text


@pytest.mark.parametrize(
    ("login", "shown"),
    [
        *((f"user:{each}", "user:[redacted]") for each in ("p@ss.word/x", "1234/abc", "12?a", "12#a")),
        *((each, "[redacted]") for each in ("TOKEN", "TOKEN:", "TOKEN@a.org:9/x")),
    ],
)
def test_all_that_could_be_a_login_is_hidden(login, shown):
    for host in ("host:9000", "host.com/x", "store"):
        assert redact_text(f"http://{login}@{host}", []) == f"http://{shown}@{host}"


@pytest.mark.parametrize(
    "command",
    ["f --token={} -v", "f --password {}", "sh -c 'API_KEY={} f'", "f -o user=me,password={}"],
)
@pytest.mark.parametrize("secret", ["abc", '"a b"'])
def test_a_commands_secrets_are_hidden(command, secret):
    hidden = redact({"flush_command": command.format(secret)}, [])
    assert hidden == {"flush_command": command.format("[redacted]")}


@pytest.mark.ranks
def test_the_flush_command_is_expanded_and_saved_without_its_password(home, cli_here):
    (home / "flush").write_text('#!/bin/sh\ntouch "$1"\n')
    (home / "flush").chmod(0o700)
    command = "~/flush ~/flushed --password=hunter2hunter2"
    done = cli_here(*words(generate=True, storage__flush_command=command), "--verbose", "--json", "-o", "r")
    texts = [done.out, done.err, *(path.read_text() for path in Path("r").iterdir())]
    assert (home / "flushed").exists() and "--password=[redacted]" in done.out
    assert not any("hunter2" in each for each in texts)


def test_a_model_in_an_unknown_users_home_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "_trainmark_model", raising=False)
    with pytest.raises(trainmark.UsageError, match="home folder of an unknown user"):
        user_model.build("~nobody-has-this-name/x.py:f", 1)


@pytest.mark.ranks
def test_no_output_holds_a_part_of_a_password(cli_here):
    endpoint = {"storage__storage_options__endpoint_url": "http://me:first@second@127.0.0.1:9"}
    done = cli_here(*words(generate=True, **endpoint), "--verbose", "--json", "-o", "r")
    texts = [done.out, done.err, *(path.read_text() for path in Path("r").iterdir())]
    assert "me:[redacted]@127" in done.out and not any(
        "first@" in each or "second@" in each for each in texts
    )


@pytest.mark.ranks
def test_a_run_expands_its_paths(home, cli_here):
    (home / "w.yaml").write_text("workflow: {generate_data: true}\ndataset: {data_folder: ~/data}\n")
    (home / "c.yaml").write_text("dataset: {num_files_train: 8, record_length_bytes: 64}\n")
    done = cli_here("io", "~/w.yaml", "--config=~/c.yaml", "--out=~/r", "workflow.train=false")
    assert done.code == 0 and len(list((home / "data/train").iterdir())) == 8
    with pytest.raises(trainmark.UsageError, match="already holds"):
        trainmark.io(Path("~/w.yaml"), config="~/c.yaml", out="~/r")
    assert checkpoint(blob=64, folder="~/saved", out="~/other") == trainmark.load("~/other")
    assert (home / "saved/global_epoch1_step1").is_dir()


def test_the_commands_for_saved_runs_expand_their_paths(home, cli_here):
    shutil.move(save("r"), home)
    assert cli_here("compare", "~/r", "~/r/result.json").code == 0
    assert cli_here("report", "~/r").code == cli_here("report", "~/r", "-o=~/page.html").code == 0
    assert (home / "r/report.html").read_bytes() == (home / "page.html").read_bytes()
