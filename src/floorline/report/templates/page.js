// Sorting and filtering. Without this script the page still shows everything.
"use strict";

const collator = new Intl.Collator("en", { numeric: true });

function sortKey(cell) {
  if (!("v" in cell.dataset)) return cell.textContent.trim();
  return cell.dataset.v === "" ? null : Number(cell.dataset.v);
}

function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const keyed = [...table.tBodies[0].rows].map((row) => [sortKey(row.cells[heading.cellIndex]), row]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null); // last, whichever the direction
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  table.tBodies[0].replaceChildren(...keyed.map(([, row]) => row));
}

function filter() {
  const words = document.getElementById("filter").value.toLowerCase().split(/\s+/);
  const onlyTrouble = Boolean(document.getElementById("trouble")?.checked);
  const sections = [...document.querySelectorAll("section")];
  for (const section of sections) {
    const text = section.dataset.words.toLowerCase();
    section.hidden = !words.every((word) => text.includes(word)) || (onlyTrouble && !section.querySelector(".trouble"));
    document.getElementById(`${section.id}-marks`)?.classList.toggle("filtered", section.hidden);
    for (const row of section.querySelectorAll("tbody tr:not(.trouble)")) row.hidden = onlyTrouble;
  }
  for (const row of document.querySelectorAll("[data-of]")) row.hidden = document.getElementById(row.dataset.of).hidden;
  const shown = sections.filter((section) => !section.hidden).length;
  document.getElementById("shown").value = shown < sections.length ? `${shown} of ${sections.length} shown` : "";
}

for (const heading of document.querySelectorAll("th")) {
  const button = document.createElement("button"); // so that a keyboard reaches it
  button.title = "Sort";
  button.append(...heading.childNodes);
  heading.append(button);
  heading.addEventListener("click", () => sortBy(heading));
}
const filters = document.querySelector(".filters");
filters.hidden = false;
filters.addEventListener("input", filter);
window.addEventListener("pageshow", filter); // a browser restores the fields after a reload
