function drawPlots() {
  for (const [id, figure] of Object.entries(JSON.parse(document.getElementById("plots").textContent))) {
    // A responsive plot takes its height from its container whenever the window is resized.
    document.getElementById(id).style.height = `${figure.layout.height}px`;
    Plotly.react(id, figure.data, {...figure.layout, uirevision: 1}, {displayModeBar: false, responsive: true});
  }
}
drawPlots();
