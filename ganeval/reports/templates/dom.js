// Look up and create elements. User-supplied text is inserted only as text nodes and attributes, never as HTML.

function getElement(id) {
  return document.getElementById(id);
}

/** Create an element. Falsy children are skipped. */
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Return the in-page link that was clicked, unless a modifier key requests a new tab or window. */
function findClickedLink(event) {
  const hasModifier = event.ctrlKey || event.metaKey || event.shiftKey;
  return hasModifier ? null : event.target.closest("a[href^='#']");
}
