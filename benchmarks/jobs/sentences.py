"""Generated sentences, whose lengths vary as those of short reviews do."""

import random

_WORDS = (
    "the a this that film book story plot actor ending music was is seemed felt never always very "
    "rather quite too and but because although with without about slow long funny warm clever"
)
_VERDICTS = ("dreadful", "wonderful")


def labelled(count):
    chance, words = random.Random(0), _WORDS.split()
    for _ in range(count):
        label, length = chance.randrange(2), min(120, int(chance.lognormvariate(3.2, 0.6)))
        yield " ".join([*chance.choices(words, k=length), _VERDICTS[label]]), label
