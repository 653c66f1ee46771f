"""The facts that an exported launch carries for us, because its own format has no place for them.

They are dotted scenario keys, such as `cluster.preset`. A script has them as JSON in one comment,
and a JSON file under one key.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from simulator.errors import refuse_file

KEY = "clustersim"
_START = re.compile(rf'^[ \t]*+# {KEY}: *(?=\{{)|"{KEY}"\s*+:\s*+(?=\{{)', re.M)


def comment_line(context: Mapping[str, Any]) -> str:
    r"""JSON escapes line breaks, so that no text can leave the comment.

    >>> print(comment_line({"name": "a\nb"}))
    # clustersim: {"name": "a\nb"}
    """
    return f"# {KEY}: {json.dumps(context)}"


def context_in(text: str, source: str) -> dict[str, Any]:
    """The keys that a file carries, if `export` wrote it."""
    if not (found := _START.search(text)):
        return {}
    try:
        context: dict[str, Any] = json.JSONDecoder().raw_decode(text, found.end())[0]
    except (ValueError, RecursionError):
        where = f"{source}:{text.count(chr(10), 0, found.end()) + 1}"
        cause = f"what follows `{KEY}` is not valid JSON"
        raise refuse_file(where, cause, "mend it, or remove it and use --set") from None
    return context
