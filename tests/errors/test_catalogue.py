"""Every entry works, a malformed one is rejected, and the generated page is current."""

import re
import textwrap

import pytest

from mmguard.errors.advice import rank_causes
from mmguard.errors.catalogue import DATA, UNKNOWN, CatalogueError, load
from mmguard.errors.context import Context
from mmguard.errors.matching import match_exception, match_line
from scripts import error_docs
from tests.explain.logs import causes, errors

ENTRIES = load().entries
RECIPE = textwrap.dedent(re.search(r"(?s)```toml\n(.*?)```", (DATA / "README.md").read_text())[1])


def expanded(example):
    """Write out the lines for which "(and 20 more lines like this)" stands."""

    def repeat(found):
        before, first, after, count = found.groups()
        steps = (int(first) + 50 * number for number in range(int(count) + 1))
        return "\n".join(f"{before}{step}{after}" for step in steps)

    return re.sub(r"(.*\[)(\d+)(/\d+\].*)\n\(and (\d+) more lines like this\)", repeat, example)


def instances(message):
    """Return a text for each choice of words in a message's wildcards."""
    choice = re.search(r"\{(.*?)\}", message)
    if not choice:
        return [message.replace("#", "12").replace("...", "a word").rstrip("$")]
    texts = (message.replace(choice[0], word) for word in choice[1].split("|"))
    return [instance for text in texts for instance in instances(text)]


@pytest.mark.parametrize("name", ENTRIES)
def test_explain_finds_the_example(name):
    entry = ENTRIES[name]
    (finding,) = errors(expanded(entry.example) + "\n")
    assert finding.code == ("collapse" if name in ("jump", "fall") else entry.code)
    assert entry.meaning in (finding.details if entry.code == UNKNOWN else [finding.subject])
    assert causes(finding) or not (entry.causes or entry.rare_causes)


def test_no_message_is_hidden_by_an_earlier_entry():
    for entry in ENTRIES.values():
        for message in entry.messages:
            assert {match_line(text) for text in instances(message)} == {entry}, message
        for message in entry.exceptions:
            assert {match_exception(text) for text in instances(message)} == {entry}, message


def test_every_cause_can_be_shown():
    usual = {cause.name for entry in ENTRIES.values() for cause in entry.causes}
    rare = {cause for entry in ENTRIES.values() for cause in entry.rare_causes}
    assert usual | {cause.name for cause in rare} == set(load().causes)
    assert [cause.name for cause in rare if not any(weight > 0 for _, weight in cause.clues)] == []


def test_the_page_is_current():
    is_current = error_docs.PAGE.read_text(encoding="utf-8") == error_docs.page()
    assert is_current, "run `python -m scripts.error_docs`"


def test_the_entry_in_the_readme_works(tmp_path):
    (tmp_path / "new.toml").write_text(f'topic = "New"\n{RECIPE}')
    (entry,) = load(tmp_path).entries.values()
    (cause,) = rank_causes(entry, Context(entry.example))
    assert (entry.code, cause.name) == ("nms-threshold", "percent-threshold")
    assert "got 50" in cause.evidence[0]


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("messages =", "mesages =", "error.nms-threshold: there is no field `mesages`"),
        ("example =", "# example =", "error.nms-threshold: `example` is missing"),
        ('["percent-threshold"]', '"percent-threshold"', "`causes` must be of type list"),
        ('["percent-threshold"]', "[3]", "each of `causes` must be of type str"),
        ('["percent-threshold"]', '["percent"]', "`percent` is not defined"),
        ("causes =", 'role = "last"\ncauses =', "`last` is not defined"),
        ("causes =", "raised_at = [{ fame = 'a' }]\ncauses =", "there is no field `fame`"),
        ("causes =", "raised_at = [{}]\ncauses =", "needs `error` or `frame`"),
        ("messages = [", 'messages = ["... #", ', "has no words"),
        ("got [1-9]", "got [1-9", "cause.percent-threshold: unterminated character set"),
        ("= 3", '= "strong"', "must be of type int"),
        ("advice =", "clue.full-moon = 1\nadvice =", "`full-moon` is not defined"),
        ("[cause.", "[causes.", "there is no field `causes`"),
        ("meaning =", "meaning", "line 3"),
    ],
)
def test_a_malformed_entry_is_rejected(tmp_path, right, wrong, complaint):
    (tmp_path / "new.toml").write_text(f'topic = "New"\n{RECIPE.replace(right, wrong)}')
    with pytest.raises(CatalogueError, match=f"^new.toml: .*{re.escape(complaint)}"):
        load(tmp_path)


def test_a_name_cannot_be_in_two_files(tmp_path):
    for name in ("a.toml", "b.toml"):
        (tmp_path / name).write_text(f'topic = "New"\n{RECIPE}')
    with pytest.raises(CatalogueError, match=r"b\.toml: cause\.percent-threshold: another file"):
        load(tmp_path)
