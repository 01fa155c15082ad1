// A live page that can no longer ask its node must not pass for a current one.
document.addEventListener("htmx:afterRequest", (event) => {
  const lost = /** @type {HTMLElement} */ (document.getElementById("lost"));
  lost.hidden = /** @type {CustomEvent} */ (event).detail.successful === true;
});

// On a phone a table has no row of headings, so each cell shows its own.
document.addEventListener("htmx:load", () => {
  for (const cell of document.querySelectorAll("td")) {
    const heading = cell.closest("table")?.tHead?.rows[0].cells[cell.cellIndex];
    if (heading && cell.colSpan === 1 && cell.textContent?.trim()) cell.dataset.heading = heading.textContent ?? "";
  }
});
