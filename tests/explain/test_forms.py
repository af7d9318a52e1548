"""The answer does not depend on what web pages, consoles and editors did to the text."""

import bz2
import codecs
import gzip
import html
import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmguard import GuardError
from mmguard.explain.lines import LONGEST
from tests.explain import founding
from tests.explain.logs import (
    BCE,
    OOM,
    answer,
    assertions,
    codes,
    errors,
    loss_line,
    losses,
    told,
    traceback,
    verdicts,
)


def each_line(change):
    return lambda log: "".join(f"{change(line)}\n" for line in log.splitlines())


# These keep the lines as they are, so the answer must be the same to the letter.
SAVED = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzipped utf-16": lambda log: gzip.compress(log.encode("utf-16")),
    "bom": lambda log: log.encode("utf-8-sig"),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda log: codecs.BOM_UTF16_BE + log.encode("utf-16-be"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-le"),
    "gbk": lambda log: log.replace("sys.platform", "系统").replace("ana@box", "用户").encode("gbk"),
    "colours": each_line(
        lambda line: f"\x1b[32m{line}\x1b[0m".replace("INFO", "\x1b[4mINFO\x1b[0m")
    ),
    "colours without escapes": each_line(lambda line: f"[1;31m{line}[0m"),
    "no indentation": each_line(str.strip),
    "quoted": each_line(lambda line: f"> {line}"),
    "code spans": each_line(lambda line: f"`{line}`"),
    "html": lambda log: f"<pre><code>{html.escape(log)}</code></pre>",
    "curly quotes": lambda log: re.sub(r'File "(.*?)"', "File \u201c\\1\u201d", log),
    "no-break spaces": lambda log: log.replace(" ", "\xa0"),
    "time stamps": each_line(lambda line: f"2024-02-01T10:00:00.123456789Z {line}"),
    "docker": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"})),
}
PASTED = {
    "no backticks": lambda log: log.replace("`", ""),
    "markdown": lambda log: re.sub(r"[`*]|__|<\w+>", "", log),
    "joined": lambda log: " ".join(log.split()),
    "joined without backticks": lambda log: " ".join(log.replace("`", "").split()),
    "breaks as tags": lambda log: html.escape(log).replace("\n", "<br>"),
    "carriage returns": lambda log: log.replace("\n", "\r"),
    "blank lines between": lambda log: log.replace("\n", "\n\n"),
    "one json string": lambda log: json.dumps({"body": log}),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms(form):
    for log in founding.ALL.values():
        assert answer(SAVED[form](log)).text(verbose=True) == answer(log).text(verbose=True)


@pytest.mark.parametrize("form", PASTED)
def test_pasted_forms(form):
    for log in founding.ALL.values():
        pasted = PASTED[form](log)
        assert verdicts(pasted) == verdicts(log)
        facts = r"\(\d+ times\)|At \S+\d|iteration \d+"
        assert re.findall(facts, told(pasted)) == re.findall(facts, told(log))


@pytest.mark.parametrize("width", [80, 100, 120, 132])
def test_assertions_that_a_console_wrapped(width):
    wrapped = re.sub(f"(.{{{width}}})", "\\1\n", assertions(BCE, 30))
    log = wrapped + traceback("RuntimeError: CUDA error: device-side assert triggered")
    assert codes(log) == ["bce-range"] and "(30 times)" in told(log)


def test_message_that_a_console_wrapped():
    assert codes(traceback("RuntimeError: all elements of input sho\nuld be between 0 and 1")) == [
        "bce-range"
    ]


def test_lines_longer_than_what_is_read_at_a_time():
    log = losses([1.5] * 900) + assertions(BCE, 1500) + traceback("RuntimeError: CUDA error")
    joined = " ".join(log.split())
    assert len(joined) > 4 * LONGEST
    assert answer(joined).loss_lines == 900 and "(1,500 times)" in told(joined)


@pytest.mark.parametrize("short", [0, 1, 20, 40])
def test_message_across_a_cut(short):
    (error,) = errors("first\n" + "." * (LONGEST - short) + f" {OOM}")
    assert (error.code, error.location.line) == ("memory", 2)


@pytest.mark.parametrize(
    "unit", ["a", " ", "[", '{"', "a.", "1: ", '"\\n', "Error: ", "Assertion "]
)
def test_long_lines_of_one_thing(unit):
    log = traceback("")[:-1] + unit * (LONGEST // len(unit)) + "\n" + OOM
    assert codes(log)[-1] == "memory" and len(told(log)) < 3000


def test_memory_does_not_grow_with_the_log(monkeypatch):
    monkeypatch.setattr("mmguard.explain.reader.MAX_LOSS_LINES", 100)

    def peak(size):
        log = "".join(
            loss_line(n + 1, {f"loss_{n}": 1.0}) + assertions(BCE, 1) for n in range(size)
        )
        data = (log + "x" * 2000 * size).encode()
        tracemalloc.start()
        try:
            assert codes(data) == ["bce-range"]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1500)  # the first call also pays for what the process allocates once
    assert peak(1500) < 1.2 * peak(300)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "'train.log' is empty"),
        pytest.param(bz2.compress(b"a log"), "'train.log' is compressed", id="bzip2"),
        pytest.param(gzip.compress(gzip.compress(b"a log")), "is compressed", id="gzip twice"),
        pytest.param(gzip.compress(b"a log")[:-9], "cannot be unpacked.*zcat", id="cut gzip"),
        pytest.param(gzip.compress(b""), "'train.log' is empty", id="empty gzip"),
        (b"PK\x03\x04....", "an archive or a checkpoint"),
        (b"\x89PNG\r\n", "a picture"),
    ],
)
def test_what_is_no_log(data, message):
    with pytest.raises(GuardError, match=message):
        answer(data)


def test_gzipped_log_has_a_limit(monkeypatch):
    log = losses([2.0, 1.9]).encode()
    monkeypatch.setattr("mmguard.explain.lines.LARGEST_UNPACKED", 1 << 20)
    assert answer(gzip.compress(log.ljust(1 << 20))).loss_lines == 2
    with pytest.raises(GuardError, match="more than 1 MiB, the limit"):
        answer(gzip.compress(log.ljust(1 << 20)) + gzip.compress(b" "))


def test_gzipped_log_of_countless_short_lines_is_refused():
    with pytest.raises(GuardError, match="more than 5,000,000 lines, the limit"):
        answer(gzip.compress(b"a\n" * 5_000_001, 1))


def test_progress_bars_do_not_count_as_lines():
    (error,) = errors("start\n 1%\r 2%\r 3%\r\n" + OOM)
    assert error.location.line == 3


def test_terminal_codes_do_not_get_through():
    evil = "\x1b]0;title\x07\x1b[2J\x9b31m\x08\u202e&#27;\x7f"
    log = traceback(f"KeyError: {evil}x", (f"/a{evil}.py", 1, "f", evil + "y"))
    for form in (log, json.dumps({"log": log + "\ud800"})):
        text = str(answer(form))
        assert "KeyError" in text and text.replace("\n", "").isprintable()


LINES = [line for log in founding.ALL.values() for line in dict.fromkeys(log.splitlines()[-70:])]
NUMBERS = ["0", "-1", "1e999", "nan", "9" * 400, "1e308", ""]
damaged = st.builds(
    lambda line, start, end, number, noise: (
        re.sub(r"\d+(\.\d+)?(?=[,\]/ ])", number, line[:end], count=start) + noise + line[end:]
    ),
    st.sampled_from([line for line in LINES if "thread: [" not in line or "[1," in line]),
    st.integers(0, 9),
    st.integers(0, 200),
    st.sampled_from(NUMBERS),
    st.text(max_size=3),
)


@settings(max_examples=60)
@given(st.lists(damaged, max_size=25), st.binary(max_size=20))
def test_any_text_gets_a_short_printable_answer(lines, junk):
    text = str(answer(b"MMCV: 1.7.1\n" + "\n".join(lines).encode() + junk))
    assert text.startswith("Found") and len(text.splitlines()) <= 80
    assert text.replace("\n", "").isprintable()
