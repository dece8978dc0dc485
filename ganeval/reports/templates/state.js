// A page's state is its URL fragment, with the parameters show, search, sort and open, and heat or boxes set to "off".

let state = parseFragment(location.hash);
let stateListener = null;

function parseFragment(fragment) {
  return new URLSearchParams(fragment.slice(1));
}

/** Return a copy of the state with `changes` applied. Null or an empty string deletes a parameter. */
function deriveState(changes) {
  const newState = new URLSearchParams(state);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === "") newState.delete(name);
    else newState.set(name, value);
  }
  return newState;
}

function updateState(changes, { replaceHistory = false } = {}) {
  state = deriveState(changes);
  // A notebook's iframe has no URL to update.
  if (location.protocol !== "about:") history[replaceHistory ? "replaceState" : "pushState"](null, "", "#" + state);
  stateListener();
}

/** Call `listener` now, and after each change of the state. */
function subscribeToState(listener) {
  stateListener = listener;
  window.onpopstate = () => {
    state = parseFragment(location.hash);
    listener();
  };
  listener();
}

function isLayerVisible(name) {
  return state.get(name) !== "off";
}

function bindSharedControls() {
  for (const input of document.querySelectorAll("[data-layer]")) {
    input.onchange = () => updateState({ [input.dataset.layer]: input.checked ? null : "off" }, { replaceHistory: true });
  }
  // Only the first character of a search adds a history entry.
  getElement("search").oninput = (event) => updateState({ search: event.target.value }, { replaceHistory: state.has("search") });
}

function renderSharedControls() {
  for (const input of document.querySelectorAll("[data-layer]")) input.checked = isLayerVisible(input.dataset.layer);
  getElement("search").value = state.get("search") ?? "";
}
