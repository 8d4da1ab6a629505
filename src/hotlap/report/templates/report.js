"use strict";
// Sorting, filtering and folding of tables, and copying of code. The page reads fine without it.

const UNITS = {
  "µs": 1e-6, ms: 1e-3, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, k: 1e3, M: 1e6, G: 1e9, T: 1e12,
};
const FEWEST_TO_SORT = 3;
const FEWEST_TO_FILTER = 13;
const collator = new Intl.Collator("en", { numeric: true });

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

/** The first figure of a cell, in base units; null if it has none. */
function figureOf(text) {
  const found = /^([-+]?\d[\d,]*\.?\d*(?:e[-+]?\d+)?) ?([^\s±]*)/.exec(text);
  return found && Number(found[1].replaceAll(",", "")) * (UNITS[found[2]] ?? 1);
}

/** A table as a tree of rows. In a flat table every row is a root. */
class Table {
  constructor(box) {
    this.box = box;
    this.body = box.querySelector("tbody");
    this.count = Number(box.dataset.rows);
    this.limit = this.page = Number(box.dataset.page);
    this.isTree = box.classList.contains("tree");
    if (this.count >= FEWEST_TO_SORT) this.addSorting();
    if (this.isTree || this.count >= FEWEST_TO_FILTER) this.addTools();
    this.body.addEventListener("click", ({ target }) => {
      if (!target.matches(".fold")) return;
      const node = this.nodes()[target.closest("tr").dataset.order];
      node.open = !node.open;
      this.draw();
      target.focus({ preventScroll: true });
    });
  }

  addSorting() {
    const headers = [...this.box.querySelector("thead tr").cells];
    for (const header of headers.filter((each) => each.textContent)) {
      header.replaceChildren(element("button", { textContent: header.textContent, title: "Sort" }));
      header.addEventListener("click", () => {
        // Figures start with the largest and names with A; a third click restores the order.
        const numeric = header.classList.contains("r");
        const turns = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
        const direction = turns[turns.indexOf(header.getAttribute("aria-sort")) + 1];
        for (const each of headers) each.removeAttribute("aria-sort");
        if (direction) header.setAttribute("aria-sort", direction);
        this.sort(header.cellIndex, numeric, direction);
      });
    }
  }

  addTools() {
    const tools = element("div", { className: "tools" });
    const button = (textContent, onclick) =>
      tools.appendChild(element("button", { textContent, onclick }));
    this.filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
    this.filter.addEventListener("input", () => this.applyFilter());
    tools.append(this.filter);
    if (this.isTree) {
      button("Fold all", () => this.fold((node) => !node.parent));
      button("Unfold all", () => this.fold(() => true));
    }
    this.status = tools.appendChild(element("output"));
    this.more = button("Show more", () => {
      this.limit += this.page;
      this.draw();
    });
    this.box.prepend(tools);
    const shown = this.body.rows.length;
    this.report(shown, shown === this.page && shown < this.count);
  }

  /** Every row in its first order. Those that the page didn't open with are parsed on demand. */
  nodes() {
    if (this.all) return this.all;
    const rest = element("template", { innerHTML: this.box.querySelector("noscript")?.textContent ?? "" });
    const rows = [];
    for (const row of [...this.body.rows, ...rest.content.querySelectorAll("tbody tr")]) {
      rows[row.dataset.order] = row;
    }
    const lastAtDepth = [];
    this.roots = [];
    this.all = rows.map((row, order) => {
      const depth = Number(row.style.getPropertyValue("--depth"));
      const fold = row.querySelector(".fold");
      const open = fold?.getAttribute("aria-expanded") === "true";
      const node = { row, order, fold, open, parent: lastAtDepth[depth - 1], children: [], kept: true };
      (node.parent?.children ?? this.roots).push(node);
      return (lastAtDepth[depth] = node);
    });
    return this.all;
  }

  /** Among siblings, so that a tree stays one. Empty cells go last either way. */
  sort(column, numeric, direction) {
    const keys = this.nodes().map(({ row }) => {
      const text = row.cells[column].textContent;
      return numeric ? figureOf(text) : text || null;
    });
    const sign = direction === "ascending" ? 1 : -1;
    const byKey = (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (numeric ? a - b : collator.compare(a, b));
    };
    const compare = (a, b) => (direction && byKey(keys[a.order], keys[b.order])) || a.order - b.order;
    this.roots.sort(compare);
    for (const node of this.all) node.children.sort(compare);
    this.draw();
  }

  /** Keeps the rows whose words match, with their ancestors. */
  applyFilter() {
    const wanted = this.filter.value.trim().toLowerCase();
    for (const node of this.nodes()) {
      node.words ??= [...node.row.cells]
        .filter((cell) => !cell.classList.contains("r"))
        .map((cell) => `${cell.textContent}\n${cell.title}`)
        .join("\n")
        .toLowerCase();
      node.kept = node.words.includes(wanted);
      // Filtering unfolds everything, and clearing the filter puts the folds back.
      node.openBefore ??= node.open;
      node.open = wanted ? true : node.openBefore;
      if (!wanted) node.openBefore = undefined;
    }
    for (const node of [...this.all].reverse()) if (node.kept && node.parent) node.parent.kept = true;
    this.limit = this.page;
    this.draw();
  }

  fold(isOpen) {
    for (const node of this.nodes()) node.open = isOpen(node);
    this.draw();
  }

  draw() {
    this.nodes();
    const rows = [];
    const waiting = [...this.roots].reverse();
    while (waiting.length && rows.length <= this.limit) {
      const node = waiting.pop();
      if (!node.kept) continue;
      rows.push(node.row);
      node.fold?.setAttribute("aria-expanded", node.open);
      if (node.open) for (const child of [...node.children].reverse()) waiting.push(child);
    }
    this.body.replaceChildren(...rows.slice(0, this.limit));
    if (this.status) this.report(this.body.rows.length, rows.length > this.limit);
  }

  report(shown, hasMore) {
    const all = `${this.count.toLocaleString("en")} rows`;
    this.status.textContent = shown === this.count ? all : `${shown.toLocaleString("en")} of ${all}`;
    this.more.hidden = !hasMore;
  }
}

for (const box of document.querySelectorAll(".table")) {
  const table = new Table(box);
  if (!table.isTree) continue;
  // A click in the flame view finds that layer in the tree below it.
  box.previousElementSibling?.addEventListener("click", ({ target }) => {
    if (!target.dataset.layer) return;
    const again = table.filter.value === target.dataset.layer;
    table.filter.value = again ? "" : target.dataset.layer;
    table.applyFilter();
  });
}

for (const code of document.querySelectorAll("pre")) {
  const box = element("div", { className: "copyable" });
  const button = element("button", { textContent: "Copy" });
  button.addEventListener("click", () => {
    // Unlike navigator.clipboard, this also works in a notebook's sandboxed frame.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
  code.replaceWith(box);
  box.append(code, button);
}

// In a notebook's frame, following "#section" would load the notebook's own address.
document.querySelector("nav")?.addEventListener("click", (event) => {
  const section = event.target.hash && document.querySelector(event.target.hash);
  if (!section || location.protocol !== "about:") return;
  event.preventDefault();
  scrollTo(0, section.offsetTop);
});
