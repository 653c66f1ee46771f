// Each "Copy" button copies the text that follows it.
for (const button of document.querySelectorAll("button.copy")) {
  button.hidden = false;
  button.onclick = async () => {
    const text = button.nextElementSibling;
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      // A frame, such as JupyterLab's, may be refused the clipboard.
      getSelection().selectAllChildren(text);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected: now press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 3000);
  };
}
