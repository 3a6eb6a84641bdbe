// Polls this page and replaces its content when it changes. Zoom and scroll positions are preserved.
let currentHtml;

function replaceContent(newMain) {
  const main = document.querySelector("main"), scrollSelector = ".scroll, .wide", {scrollX, scrollY} = window;
  const positions = [...main.querySelectorAll(scrollSelector)].map(container => [container.scrollLeft, container.scrollTop]);
  for (const plot of main.querySelectorAll(".js-plotly-plot")) {
    const placeholder = newMain.querySelector(`#${plot.id}`);
    placeholder ? placeholder.replaceWith(plot) : Plotly.purge(plot);
  }
  main.replaceWith(newMain);
  drawPlots();
  newMain.querySelectorAll(scrollSelector).forEach((container, index) => container.scrollTo(...positions[index] ?? [0, 0]));
  window.scrollTo(scrollX, scrollY);
}

async function refreshPage() {
  const text = document.hidden ? currentHtml : await fetch(location.href).then(response => response.text(), () => null);
  document.getElementById("offline").hidden = text !== null;
  const newMain = text && text !== currentHtml && new DOMParser().parseFromString(text, "text/html").querySelector("main");
  setTimeout(refreshPage, 2000);
  if (newMain) {
    currentHtml = text;
    replaceContent(document.adoptNode(newMain));
  }
}
setTimeout(refreshPage, 2000);
