"""Undoes what word processors, chat and web pages do to a spec, outside its strings."""

from __future__ import annotations

import re

_DOUBLE, _SINGLE = "\u201c\u201d\u201e", "\u2018\u2019"
_ODD_BLANKS = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", "\x1a": ""}
_ODD = f"[{''.join(_ODD_BLANKS)}]"
_BLANKS = rf"(?:[ \t]|{_ODD})*+"
# In straight quotes, in any of the three languages. An apostrophe in a word starts none.
_STRING = r"""(?<!\w)(?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:''|[^'\n])*')"""
# Curly quotes are delimiters only where they enclose a whole key or value.
_CURLY_STRING = (
    rf"(?P<before>(?:^{_BLANKS}-|^|[\[{{,:=]){_BLANKS})"
    rf"""(?:[{_DOUBLE}](?P<double>.*?)[{_DOUBLE}"]|[{_SINGLE}](?P<single>.*?)[{_SINGLE}'])"""
    rf"(?={_BLANKS}(?:[\]}},:=#]|/[/*]|$))"
)
# Between two letters, an odd blank is part of one of YAML's unquoted strings.
_SYNTAX = re.compile(
    rf"(?P<string>{_STRING})|{_CURLY_STRING}|(?<!\w){_ODD}|{_ODD}(?!\w)", re.MULTILINE
)


def plain_syntax(text: str) -> str:
    """With straight quotes as delimiters, plain spaces, and no Markdown fence."""
    return re.sub(r"(?m)^```\w* *$", "", _SYNTAX.sub(_plain, text))


def _plain(found: re.Match[str]) -> str:
    blanks = str.maketrans(_ODD_BLANKS)
    for group, quote in (("double", '"'), ("single", "'")):
        if found[group] is not None:
            return f"{found['before'].translate(blanks)}{quote}{found[group]}{quote}"
    return found["string"] or found[0].translate(blanks)


def has_curly_quotes(text: str) -> bool:
    return any(quote in text for quote in _DOUBLE + _SINGLE)


def without_tabs(text: str) -> str:
    """For YAML, which takes no tab as white space."""
    pattern = rf"(?P<string>{_STRING})|[ \t]+"
    return re.sub(pattern, lambda found: found["string"] or found[0].expandtabs(4), text)
