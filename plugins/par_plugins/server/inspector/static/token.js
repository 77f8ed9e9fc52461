// The token, which lasts as long as the tab.

import { h } from "./dom.js";
import { problem } from "./parts.js";

const KEY = `par-token ${location.pathname}`;
let asking = null;

export const token = () => sessionStorage.getItem(KEY);

/** Resolves once there is another token than the refused one. Requests that fail together share one question. */
export function replaceToken(refused) {
  if (token() !== refused) return Promise.resolve();
  return (asking ??= new Promise((resolve) => {
    const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, input.value.trim());
      dialog.remove();
      asking = null;
      resolve();
    };
    const form = h(
      "form.stack",
      { onsubmit },
      h("h2", "This server needs a token"),
      h("p.muted", "It is kept in this tab, and decides whose sessions you see."),
      refused && problem({ message: "That token was refused." }),
      h("label", "Token", input),
      h("button.primary", "Continue"),
    );
    const dialog = h("dialog.token", { "aria-label": "Token", onclose: () => dialog.showModal() }, form);
    document.body.append(dialog);
    dialog.showModal();
  }));
}
