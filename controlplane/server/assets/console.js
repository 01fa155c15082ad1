// A live page that can no longer ask its node must not pass for a current one.
document.addEventListener("htmx:afterRequest", (event) => {
  const lost = /** @type {HTMLElement} */ (document.getElementById("lost"));
  lost.hidden = /** @type {CustomEvent} */ (event).detail.successful === true;
});
