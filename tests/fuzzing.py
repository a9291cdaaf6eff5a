"""Seeded damage to text, for the tests of parsers."""

import random
import re

_ODD = [
    "",
    " ",
    "\n",
    "\0",
    "\\",
    '"',
    "'",
    "é",
    "²",
    "٣",
    "\ud800",
    "-",
    "0x",
    "1e999",
    "9" * 5000,
    "#",
    "...",
    "*",
    "@",
    "%",
]


def mutations(texts, count, seed=0):
    """Texts with a few tokens dropped, doubled, or replaced by odd ones or by those of other texts."""
    rng = random.Random(seed)
    tokenised = [re.findall(r"\w+|\s+|.", text) for text in texts]
    pool = [token for tokens in tokenised for token in tokens]
    for _ in range(count):
        tokens = list(rng.choice(tokenised))
        for _ in range(rng.choice((1, 1, 2, 4))):
            at = rng.randrange(len(tokens))
            alike = [each for each in rng.sample(pool, 20) if each.isalnum() == tokens[at].isalnum()] or [""]
            tokens[at] = rng.choice(
                (rng.choice(_ODD), tokens[at] * 2, alike[0], alike[-1], tokens[at] + rng.choice(pool))
            )
        yield "".join(tokens)
