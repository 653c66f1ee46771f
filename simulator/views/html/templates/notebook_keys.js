// JupyterLab would take the arrow keys and Enter from a slider or a button, so plain keys stop at
// `element`. Its shortcuts, such as Ctrl+S and Shift+Enter, go on to it.
function keepPlainKeys(element) {
  element.onkeydown = (event) => {
    const isShortcut = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
    if (!isShortcut) event.stopPropagation();
  };
}
