// Keeps the end of the messages in view as they grow and as the window changes, until the reader scrolls back.

const NEAR_PIXELS = 24;

/** Returns a way to go to the end, and to follow it again. */
export function follow(scroller, content, button) {
  let [isFollowing, isHeld, last] = [true, false, {}];
  const measure = () => ({ top: scroller.scrollTop, length: scroller.scrollHeight, width: scroller.clientWidth, height: scroller.clientHeight });

  function setFollowing(value) {
    button.hidden = isFollowing = value;
    scroller.classList.toggle("is-following", value);
  }

  function keepUp() {
    if (isFollowing && !isHeld) scroller.scrollTop = scroller.scrollHeight;
    last = measure();
    if (last.length <= last.height) setFollowing(true);
  }

  function goToEnd() {
    setFollowing(true);
    keepUp();
  }

  scroller.onscroll = () => {
    const now = measure();
    const isByLayout = now.length < last.length || now.width !== last.width || now.height !== last.height;
    if (now.top < last.top && !isByLayout) setFollowing(now.length - now.top - now.height < 2);
    else if (now.length - now.top - now.height < NEAR_PIXELS) setFollowing(true);
    last = now;
  };

  // Text must not move from under a pointer that is selecting it, or that is about to click.
  content.addEventListener("pointerdown", ({ button: pressed }) => (isHeld = pressed === 0));
  for (const name of ["pointerup", "pointercancel"]) {
    addEventListener(name, () => {
      if (isHeld) requestAnimationFrame(keepUp);
      isHeld = false;
    });
  }
  // What the reader unfolds opens downwards, from where they are.
  content.addEventListener("click", ({ target }) => target.matches("details:not([open]) > summary") && !target.closest('[aria-busy="true"]') && setFollowing(false));

  const observer = new ResizeObserver(keepUp);
  observer.observe(scroller);
  observer.observe(content);
  button.onclick = goToEnd;
  setFollowing(true);
  return goToEnd;
}
