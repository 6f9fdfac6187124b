// Keeps the page live by fetching it again. The server has escaped all data; nothing here builds markup.
let shown = null;

async function refresh() {
  const stale = document.getElementById("stale");
  const began = performance.now();
  try {
    if (!document.hidden && getSelection().isCollapsed) {
      // A URL with a login in it cannot be fetched, but the browser remembers the login.
      const reply = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(10000) });
      if (!reply.ok) throw new Error(reply.statusText);
      const page = await reply.text();
      if (page !== shown) {
        const main = new DOMParser().parseFromString(page, "text/html").querySelector("main");
        for (const open of document.querySelectorAll("details[open]")) {
          main.querySelector(`#${open.id}`)?.setAttribute("open", "");
        }
        document.querySelector("main").replaceWith(main);
        shown = page;
      }
      stale.hidden = true;
    }
  } catch {
    stale.hidden = false;
  }
  // A page that is slow to make is asked for less often, so that watching does not slow the work.
  setTimeout(refresh, Math.max(1000, 20 * Math.min(performance.now() - began, 500)));
}

setTimeout(refresh, 1000);
