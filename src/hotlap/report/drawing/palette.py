"""The colours of the page and its charts, as (light, dark). Red is kept for what needs a look."""

COLOURS = {
    "paper": ("#ffffff", "#12161d"),
    "panel": ("#f3f5f9", "#1c222c"),
    "line": ("#dde2ea", "#303947"),
    "ink": ("#1a2230", "#e6eaf1"),
    "dim": ("#5b6576", "#9ca8b9"),
    "blue": ("#1764ab", "#6cb2f0"),
    "red": ("#c8201e", "#ff7a70"),
    "amber": ("#9a6200", "#e3b04f"),
    # Fills that `ink` can be read on.
    "blue-fill": ("#86b9e8", "#2a68a6"),
    "blue-pale": ("#cfe3f6", "#264261"),
    "red-fill": ("#f5a39d", "#a33632"),
    "amber-fill": ("#f3cb70", "#85621a"),
    "amber-pale": ("#fbecc6", "#524321"),
    "violet-fill": ("#c3b1e6", "#614d96"),
    "grey-fill": ("#d3d8e0", "#464f5e"),
}
