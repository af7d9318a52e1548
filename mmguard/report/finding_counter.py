"""Count faults, and recognise one that has been seen before."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Iterable, Iterator

from mmguard.findings import BATCH_CODES, BEYOND_CHANCE, Action, Code, Finding, counted, listing


@dataclass
class FaultCount:
    """A fault and how often it has occurred.

    Attributes:
        keys: What identifies a repeat. For a fault in the model's numbers, these are the files
            that were in every one of its batches, so there are fewer with each repeat.
    """

    code: str
    keys: list[str]
    times: int = 0


class FindingCounter:
    def __init__(self, entries: Iterable[dict[str, Any]] = ()) -> None:
        self._entries = [FaultCount(**entry) for entry in entries]
        self._by_key = {(entry.code, key): entry for entry in self._entries for key in entry.keys}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def knows(self, finding: Finding) -> bool:
        return any((finding.code, key) in self._by_key for key in _keys(finding))

    def add(self, finding: Finding) -> bool:
        """Count a finding, and return whether it is new."""
        code, keys = str(finding.code), _keys(finding)
        known = [self._by_key[code, key] for key in keys if (code, key) in self._by_key]
        if known:
            entry = max(known, key=lambda entry: entry.times)
            for key in set(entry.keys) - set(keys):
                entry.keys.remove(key)
                del self._by_key[code, key]
        else:
            entry = FaultCount(code, keys)
            self._entries.append(entry)
            self._by_key.update({(code, key): entry for key in keys})
        entry.times += 1
        return not known

    def entries(self) -> list[dict[str, Any]]:
        return [asdict(entry) for entry in self._entries]

    def lines(self) -> Iterator[str]:
        """Return a line for each code: how often, and where."""
        for code in dict.fromkeys(entry.code for entry in self._entries):
            entries = sorted((e for e in self._entries if e.code == code), key=lambda e: -e.times)
            line = f"{code}: {counted(sum(entry.times for entry in entries), 'time')}"
            top = entries[0]
            if Code(code) not in BATCH_CODES:
                files = listing(dict.fromkeys(key for e in entries for key in e.keys if key), 3)
                line += f", in {files}" if files else ""
            elif top.times >= BEYOND_CHANCE and any(top.keys):
                line += f", {top.times} of them with {listing(top.keys)} in the batch"
            yield line


def _keys(finding: Finding) -> list[str]:
    if finding.code is Code.PIPELINE_ERROR:
        return [finding.subject]
    batch = finding.location.batch if finding.action is Action.SKIP else ()
    return list(dict.fromkeys(batch or finding.location.files)) or [""]
