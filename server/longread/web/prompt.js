// The modal dialog that prompts for an API key or a password.

const dialog = document.querySelector("#prompt");
const input = document.querySelector("#prompt-input");
let pendingPrompt = null; // requests that fail together share one prompt

/** Show the dialog with `title` and `message`. Resolve to the entered text, or to null if the user cancels. */
export function promptForSecret(title, message) {
  pendingPrompt ??= new Promise((resolve) => {
    dialog.querySelector("#prompt-title").textContent = title;
    dialog.querySelector("#prompt-message").textContent = message;
    dialog.returnValue = "";
    dialog.onclose = () => {
      resolve(dialog.returnValue === "submit" ? input.value : null);
      input.value = "";
      pendingPrompt = null;
    };
    dialog.showModal();
  });
  return pendingPrompt;
}
