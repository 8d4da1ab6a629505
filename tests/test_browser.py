"""The page in headless Chromium. Any console message, dialog or request fails a test."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from test_report import HARMLESS, HOSTILE, profile_of, records

from hotlap.api.result import Result
from hotlap.report.diff import diff_document
from hotlap.report.document import Document, Section, Table
from hotlap.report.html import to_html
from hotlap.report.outputs import document_of
from hotlap.results.differences import differences

playwright = pytest.importorskip("playwright.sync_api")
# Sorted as text, or without their units, these would come in other orders.
TIMES = {"a.quick": 900e-6, "a.slow": 11e-3, "a.middle": 2e-3, "b.only": 1.5, "c": 30e-6}
TREE = ["(model)", "a", "a.quick", "a.slow", "a.middle", "b", "b.only", "c"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, since opening one takes longer than most tests."""
    return browser.new_page(viewport={"width": 1024, "height": 700}, permissions=["clipboard-read"])


@pytest.fixture
def visit(tab):
    def visit(document):
        path.write_text(document if isinstance(document, str) else to_html(document), "utf-8")
        tab.goto(path.as_uri())
        return tab

    def complain(happened):
        if getattr(happened, "url", None) != path.as_uri():
            trouble.append(happened)

    path, trouble = Path("report.html").absolute(), []
    events = ("console", "pageerror", "dialog", "request")
    tab.set_default_timeout(120_000)
    for event in events:
        tab.on(event, complain)
    yield visit
    for event in events:
        tab.remove_listener(event, complain)
    assert trouble == []


def names(table):
    return table.locator("tbody td:first-child").evaluate_all(
        "(cells) => cells.map((cell) => cell.title || cell.textContent)"
    )


def sort(table, header):
    table.locator("th", has_text=header).click()


def fold(table, row):
    table.locator("tbody tr").nth(row).locator(".fold").click()


def test_every_kind_shows_users_text_and_fits_a_laptop_in_both_themes(visit):
    made = records(HOSTILE)
    changes = differences(profile_of(TIMES), made["profile"], ("old", "new"))
    for document in [*map(document_of, made.values()), diff_document(changes)]:
        page = visit(document)
        assert HARMLESS in page.inner_text("body")
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 1024
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        paper, label = page.evaluate(
            """[getComputedStyle(document.body).backgroundColor,
                getComputedStyle(document.querySelector("svg text")).fill]
               .map((colour) => Number(colour.match(/\\d+/)))"""
        )
        assert (paper > 200, label < 60) == (is_light, is_light)


def test_a_deep_models_tree_shows_its_last_column(visit):
    deep = "bert.encoder.layer.0.attention.self.scaled_dot_product_attention"
    page = visit(document_of(profile_of({f"vision_tower.text_model.{deep}": 1e-3})))
    assert page.locator(".tree .scroll").evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_a_tree_sorts_among_siblings(visit):
    tree = visit(document_of(profile_of(TIMES))).locator(".tree")
    assert names(tree) == TREE
    sort(tree, "Forward")
    assert names(tree) == ["(model)", "b", "b.only", "a", "a.slow", "a.middle", "a.quick", "c"]
    sort(tree, "Forward")
    assert names(tree) == ["(model)", "c", "a", "a.quick", "a.middle", "a.slow", "b", "b.only"]
    sort(tree, "Forward")
    assert names(tree) == TREE


def test_a_flat_table_sorts_names_and_figures_with_blanks_last(visit):
    rows = [["n10", "1,000 B"], ["n2", ""], ["n1", "2.00 GiB"], ["n3", "900 MiB"]]
    page = visit(Document("", "", "", [], [Section("", [Table(["Name", "Size"], "lr", rows)])]))
    for header, order in [
        ("Name", ["n1", "n2", "n3", "n10"]),
        ("Size", ["n1", "n3", "n10", "n2"]),
        ("Size", ["n10", "n3", "n1", "n2"]),
    ]:
        sort(page, header)
        assert names(page) == order


def test_each_tree_of_a_page_folds_and_filters_by_itself(visit):
    document = document_of(profile_of(TIMES))
    page = visit(replace(document, sections=[*document.sections, *document.sections]))
    other, tree = page.locator(".tree").all()
    fold(tree, 1)
    folded = ["(model)", "a", "b", "b.only", "c"]
    assert names(tree) == folded
    tree.get_by_label("Filter").fill("SLOW")
    assert names(tree) == ["(model)", "a", "a.slow"]
    tree.get_by_label("Filter").fill("")
    assert names(tree) == folded
    tree.get_by_text("Fold all", exact=True).click()
    assert names(tree) == ["(model)", "a", "b", "c"]
    tree.get_by_text("Unfold all").click()
    assert names(tree) == TREE
    page.locator('[data-layer="b.only"]').last.click()
    assert names(tree) == ["(model)", "b", "b.only"]
    assert names(other) == TREE


def test_thousands_of_layers_open_folded_and_all_are_within_reach(visit):
    times = {f"b{block}.n{leaf}": 1e-4 for block in range(100) for leaf in range(20)}
    page = visit(document_of(profile_of(times | {"b99.n19": 1, f"b99.{HOSTILE}": 1e-4})))
    assert page.evaluate("document.querySelectorAll('*').length") < 8000
    tree = page.locator(".tree")
    assert names(tree) == ["(model)", *(f"b{block}" for block in range(100))]
    tree.get_by_label("Filter").fill("onerror")
    assert names(tree) == ["(model)", "b99", f"b99.{HARMLESS}"]
    tree.get_by_label("Filter").fill("")
    sort(tree, "Forward")
    tree.get_by_text("Unfold all").click()
    first = names(tree)
    assert first[:3] == ["(model)", "b99", "b99.n19"]
    tree.get_by_text("Show more").click()
    assert len(names(tree)) == 2 * len(first)


def test_without_scripts_every_layer_is_there(browser):
    times = {f"b{block}.n{leaf}": 1e-4 for block in range(4) for leaf in range(100)}
    page = browser.new_page(java_script_enabled=False)
    page.set_content(to_html(document_of(profile_of(times))))
    assert set(times) <= set(names(page))
    page.close()


def test_the_policy_stops_a_script_that_is_not_the_pages_own(browser):
    html = to_html(document_of(profile_of(TIMES)))
    page = browser.new_page()
    page.set_content(html.replace("<main>", "<main><script>document.title = 'ran'</script>"))
    assert page.title().startswith("hotlap profile")
    assert page.locator(".tools").count() > 0
    page.close()


def test_a_notebook_shows_a_working_report(visit):
    frame = visit(Result(profile_of(TIMES), Path())._repr_html_()).frame_locator("iframe")
    frame.get_by_role("link", name="Layers").click()
    tree = frame.locator(".tree")
    tree.get_by_label("Filter").fill("only")
    assert names(tree) == ["(model)", "b", "b.only"]


def test_the_recipe_can_be_copied(visit):
    page = visit(document_of(records()["tune"]))
    page.get_by_role("button", name="Copy").first.click()
    assert "batch_size = 16" in page.evaluate("navigator.clipboard.readText()")
