"""Lists a run's alarms, and what their replays found, in its description, after whatever the user has written there."""

import collections
import re
from collections.abc import Iterable

from reporters._common.text import escaped, shortened, story_of
from reporters._log.format import Record

DESCRIPTION_TAG = "mlflow.note.content"
_HEADING = "**Alarms fired in this run.**"
_OURS = re.compile(
    rf"\n*{re.escape(_HEADING)}\s*(^(- .*(times|once|more)\.|- .* found this:|  - `.*`)\r?$\n?)*", re.MULTILINE
)
_MAX_LISTED = 10
# These keep a description within the 5,000 characters that any store takes.
_MAX_STORIES, _MAX_SENTENCES, _MAX_SENTENCE = 2, 6, 250


def _code(text: str, most: int = 100) -> str:
    """Returns Markdown that shows a text as it is."""
    text = shortened(escaped(text), most)
    fence = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def with_alarms(description: str, events: Iterable[Record]) -> str:
    """Returns a description in which the list of alarms, if there are any, is that of these events."""
    steps, stories = collections.defaultdict(list), list[str]()
    for event in events:
        if (story := story_of(event.get("details"))) and len(stories) < _MAX_STORIES:
            told = [f"- {_code(event['name'])} at step {event['step']:,} found this:"]
            stories.append("\n".join(told + [f"  - {_code(line, _MAX_SENTENCE)}" for line in story[:_MAX_SENTENCES]]))
        if "/alarm/" in f"/{event['name']}":  # A reporter may have given it a prefix.
            steps[event["name"].removeprefix("alarm/")].append(event["step"])
    lines = []
    for name, found in sorted(steps.items(), key=lambda item: min(item[1])):
        count = "once" if len(found) == 1 else f"the first of {len(found):,} times"
        lines.append(f"- {_code(name)} at step {min(found):,}, {count}.")
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"- And {len(lines) - _MAX_LISTED:,} more."]
    lines += stories
    parts = [part.strip("\n") for part in _OURS.sub("\0", description).split("\0")]
    if not lines and len(parts) == 1:
        return description
    return "\n\n".join(filter(None, [*parts, *([_HEADING, "\n".join(lines)] if lines else [])]))
