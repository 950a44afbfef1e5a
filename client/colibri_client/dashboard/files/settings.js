// Small values that the browser keeps. If it refuses, as when it blocks a site's data, they last as long as the page.

function keptIn(storage) {
  const refused = new Map();
  return {
    get(name) {
      try {
        return refused.get(name) ?? window[storage].getItem(name);
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[storage].setItem(name, value);
        refused.delete(name);
      } catch {
        refused.set(name, value);
      }
    },
  };
}

export const forBrowser = keptIn("localStorage");
export const forTab = keptIn("sessionStorage");

/** Unlike `crypto.randomUUID`, this works on a page that another machine serves over plain HTTP. */
export const randomId = () => [...crypto.getRandomValues(new Uint32Array(4))].map((word) => word.toString(36)).join("");
