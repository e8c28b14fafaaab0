// Plays a race. The first image is whole, and each later one holds only the pixels that changed.
addEventListener("load", () => {
  const FRAME_MS = 100;

  for (const player of document.querySelectorAll(".player")) {
    const frames = [...player.querySelectorAll(".frames img")];
    const panels = [...player.querySelectorAll("canvas")];
    const button = player.querySelector("button");
    const scrubber = player.querySelector("input");
    const last = frames.length - 1;
    let shown = -1;
    let timer = null;

    const show = (wanted) => {
      for (const frame of frames.slice(wanted < shown ? 0 : shown + 1, wanted + 1)) {
        // The panels lie side by side in an image, and on a phone one above the other.
        panels.forEach((panel, i) => panel.getContext("2d").drawImage(frame, -i * panel.width, 0));
      }
      scrubber.value = shown = wanted;
    };
    const pause = () => {
      clearInterval(timer);
      timer = null;
      button.textContent = "Play";
    };
    const play = () => {
      if (shown === last) show(0);
      button.textContent = "Pause";
      timer = setInterval(() => (shown < last ? show(shown + 1) : pause()), FRAME_MS);
    };

    button.addEventListener("click", () => (timer === null ? play() : pause()));
    scrubber.addEventListener("input", () => {
      pause();
      show(scrubber.valueAsNumber);
    });
    show(last);
    player.hidden = false;
  }
});
