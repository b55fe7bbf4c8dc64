"""Removes passwords and signatures from URLs, before they are printed or stored."""

import re
from typing import Any

REDACTED = "***"
# From the colon after a URL's scheme. Path normalization collapses `://` to `:/`.
URL_TAIL_PATTERN = re.compile(r"(?<=\w):/\S+")
# The start of `token@` or `user:password@`, in the text before the last `@`. A collapsed URL must have a password,
# because a local path can contain `:/` and `@` too.
USER_INFO_START_PATTERN = re.compile(r"://(?=[^/]*[:@])|:/(?=[^/]*:[^/])")
SECRET_WORDS = r"sig(?![a-z])|signature|token(?!iz)|key(?!word)|secret|passw|pwd|credential|auth(?!ors?\b)"
# The value ends at the next parameter, or before the punctuation of the surrounding sentence.
SECRET_PARAMETER_PATTERN = re.compile(
    rf"""(?<=[?&#;])(?=[\w.-]*?(?:{SECRET_WORDS}))([\w.-]++)=[^&]*?(?=&|['"),.:]{{0,4}}\Z)""", re.IGNORECASE
)


def redact_secrets(text: str) -> str:
    """Return `text` without the user information and the secret query parameters of its URLs."""
    return URL_TAIL_PATTERN.sub(lambda match: _redact_url(match[0]), text)


def _redact_url(url: str) -> str:
    # A password may contain `@` and `/`, so it extends to the last `@`.
    user_info_end = url.rfind("@") + 1
    if match := USER_INFO_START_PATTERN.search(url, 0, user_info_end):
        prefix, remainder = url[: match.end()], url[user_info_end:]
        if _redact_query(url[:user_info_end]) != url[:user_info_end]:  # the `@` may be inside a secret parameter
            remainder = REDACTED
        url = f"{prefix}{REDACTED}@{remainder}"
    return _redact_query(url)


def _redact_query(url: str) -> str:
    return SECRET_PARAMETER_PATTERN.sub(rf"\1={REDACTED}", url)


def redact_content(node: Any) -> Any:
    """Return a copy of the JSON value `node`, with the secrets in its strings and keys redacted."""
    if isinstance(node, str):
        # The password of a value that is one URL may even contain spaces.
        return _redact_url(node) if re.match(r"[\w+.:-]+:/", node) else redact_secrets(node)
    if isinstance(node, list):
        return [redact_content(item) for item in node]
    if not isinstance(node, dict):
        return node
    content: dict[Any, Any] = {}
    for key, value in node.items():
        redacted_key = redact_content(key)
        while redacted_key in content:  # keys that differ only in a secret must stay distinct
            redacted_key += f" ({len(content)})"
        content[redacted_key] = redact_content(value)
    return content
