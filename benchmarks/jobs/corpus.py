"""Real English that every machine has: the sentences of the pages that Python's `help()` shows.

The text is Python's documentation, © the Python Software Foundation, under the PSF License. It
differs a little between versions of Python. No sentence is left out for being long or short,
except for fragments of under four words.
"""

import random
import re
from pydoc_data.topics import topics

# Each part of the documentation, with the names of its topics. The first that matches counts.
PARTS = {
    "debugger": r"debugger",
    "built-in types": r"types.+|bltin-.+|string-methods|formatstrings|specialattrs|truth",
    "data model": r"types|objects|specialnames|customization|attribute-access|context-.+|.+-types",
    "syntax and execution": r".+",
}


def _sentences(page):
    for block in re.split(r"\n\s*\n", page):
        paragraph = " ".join(block.split())
        code_or_heading = re.search(r"::=|>>>|---|===|\*\*\*", paragraph)
        if re.fullmatch(r"[A-Z].*[.:]", paragraph) and not code_or_heading:
            sentences = re.split(r"(?<=\.) (?=[A-Z])", paragraph)
            yield from (each for each in sentences if len(each.split()) >= 4)


def labelled():
    """Each sentence once, in the order of the text, with the number of its part."""
    found = {}
    for topic, page in topics.items():
        part = next(n for n, names in enumerate(PARTS.values()) if re.fullmatch(names, topic))
        for sentence in _sentences(page):
            found.setdefault(sentence, part)
    return list(found.items())


def sentences():
    return [sentence for sentence, _ in labelled()]


def passages():
    """Each paragraph once, headings and examples included, as a search index would take them."""
    blocks = (block for page in topics.values() for block in re.split(r"\n\s*\n", page))
    return list(dict.fromkeys(" ".join(block.split()) for block in blocks if block.strip()))


def split():
    """The labelled sentences to train on, and a fifth that is held out."""
    rows = labelled()
    random.Random(0).shuffle(rows)
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]
