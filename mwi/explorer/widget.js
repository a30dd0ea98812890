// Shows the scene that Python draws, adds its controls and charts, and reports clicks and settings.
// Python has escaped any text of the user's in the scene's HTML.

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Changes only what differs: to lay out and paint whole boards takes longer than the model does.
function update(parent, wanted) {
  wanted.forEach((fresh, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.cloneNode().isEqualNode(fresh.cloneNode())) update(old, [...fresh.childNodes]);
    else old.replaceWith(fresh);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// A chart's names come escaped, as plotly wants them.
const keyEntry = ({ name, marker }) => make("span", {}, make("b", { style: `color: ${marker.color}` }, "■ "), Object.assign(make("bdi"), { innerHTML: name }));

// plotly.js comes from the kernel, so that nothing needs the network. Each view asks its own kernel
// until one has answered, as a kernel that was asked may have died.
function plotly(model, asked) {
  const shared = (window.mwiPlotlyLoader ??= {});
  shared.promise ??= new Promise((resolve) => (shared.resolve = resolve));
  if (!shared.loading && !asked.has(model)) {
    asked.add(model);
    model.on("msg:custom", (message) => {
      if (!message.plotly || shared.loading) return;
      shared.loading = true;
      const script = make("script", { src: URL.createObjectURL(new Blob([message.plotly], { type: "text/javascript" })) });
      const theirs = window.Plotly;
      script.onload = () => {
        shared.resolve(window.Plotly);
        window.Plotly = theirs ?? window.Plotly;
      };
      document.head.append(script);
    });
    model.send({ wants: "plotly" });
  }
  return shared.promise;
}

// Bars with long names lie on their side, where the names can be read.
function upright({ data, layout }) {
  if (data[0].type !== "bar" || data[0].x.every((name) => name.length <= 10)) return [data, layout];
  const turned = data.map((series) => ({ ...series, x: series.y, y: series.x, orientation: "h" }));
  const yaxis = { type: "category", autorange: "reversed", automargin: true, dtick: 1, tickfont: { size: 10 } };
  return [turned, { xaxis: layout.yaxis, yaxis, height: Math.max(170, 42 + 14 * data[0].x.length) }];
}

function drawControl(control, send) {
  const shown = make("output");
  const input = control.options
    ? make("select", {}, ...(control.labels ?? control.options).map((option) => make("option", {}, option)))
    : make("input", { type: "range", step: control.step ?? 1 });
  input.name = control.name;
  input.addEventListener("input", () => {
    const value = control.options ? control.options[input.selectedIndex] : Number(input.value);
    shown.value = control.options ? "" : value;
    send({ set: { [control.name]: value } });
  });
  const label = make("label", {}, control.label, input, shown);
  label.dataset.kind = JSON.stringify([control.name, control.options]);
  return label;
}

function render({ model, el }) {
  const { colours, layout } = model.get("_theme");
  const style = Object.entries(colours).map(([name, colour]) => `--${name}: ${colour}`).join(";");
  const [controls, drawn, graphs, charts, rest] = ["controls", "drawn", "graphs", "charts", "rest"].map((name) => make("div", { class: name }));
  const [status, copied, code] = [make("div", { class: "status", role: "status" }), make("span"), make("pre", { hidden: "" })];
  const panes = make("div", { class: "panes" }, make("div", {}, drawn, status), graphs, make("div", {}, charts, rest));
  const copy = make("button", { class: "copy" }, "Copy as code");
  const keys = { tabindex: 0, "data-lm-suppress-shortcuts": "true" }; // or the notebook takes the arrow keys
  const root = make("div", { class: "mwi-explorer", style, ...keys }, controls, panes, make("div", {}, copy, " ", copied), code);
  const asked = new Set();
  el.append(root);

  // One request at a time. Of a slider's values that pile up meanwhile, only the last is sent.
  const queue = [];
  let waiting = false;
  let copying = false;
  let timer;
  let alarm;
  function send(message) {
    const key = (m) => m?.set && Object.keys(m.set)[0];
    if (key(message) && key(message) === key(queue.at(-1))) queue.pop();
    queue.push(message);
    next();
  }
  function next() {
    if (!waiting && queue.length) {
      waiting = true;
      model.send(queue.shift());
    }
    root.classList.toggle("waiting", waiting);
    clearTimeout(timer);
    if (waiting) timer = setTimeout(() => root.classList.add("slow"), 600);
    else root.classList.remove("slow");
    if (waiting) alarm ??= setTimeout(() => (status.textContent = "No answer yet. The kernel is busy, or was restarted; if so, run this cell again."), 8000);
    else alarm = clearTimeout(alarm);
  }

  let scene;
  async function drawCharts() {
    const wanted = () => scene.panels.filter((panel) => panel.kind === "chart");
    if (!wanted().length) return charts.replaceChildren();
    if (!charts.clientWidth) return;
    const Plotly = await plotly(model, asked);
    const across = Math.min(wanted().length, Math.max(1, Math.floor(charts.clientWidth / 260)), wanted().length === 4 ? 2 : 3);
    const width = Math.floor(charts.clientWidth / across) - 8;
    while (charts.children.length > wanted().length) {
      Plotly.purge(charts.lastChild.lastChild);
      charts.lastChild.remove();
    }
    wanted().forEach((panel, i) => {
      const figure = charts.children[i] ?? charts.appendChild(make("figure", {}, make("figcaption"), make("small"), make("div", { class: "key" }), make("div")));
      [figure.children[0].textContent, figure.children[1].textContent, figure.style.width] = [panel.title, panel.hint, `${width}px`];
      // plotly's own legend would take its room from the plot, which has little.
      figure.children[2].replaceChildren(...(panel.data.length > 1 ? panel.data : []).map(keyEntry));
      const size = { width, height: 170, font: { ...layout.font, size: 11 }, margin: { l: 40, r: 12, t: 6, b: 32 }, showlegend: false, template: undefined };
      const [data, axes] = upright(panel);
      Plotly.react(figure.lastChild, data, structuredClone({ ...layout, ...size, ...axes }), { displayModeBar: false });
    });
  }

  function draw() {
    scene = JSON.parse(model.get("_scene"));
    scene.controls.forEach((control, i) => {
      let label = controls.children[i];
      if (label?.dataset.kind !== JSON.stringify([control.name, control.options])) {
        const fresh = drawControl(control, send);
        label ? label.replaceWith(fresh) : controls.append(fresh);
        label = fresh;
      }
      if (queue.some((message) => control.name in (message.set ?? {}))) return; // it is being dragged
      const [input, shown] = label.children;
      if (control.options) input.selectedIndex = control.options.indexOf(control.value);
      else Object.assign(input, { min: control.low, max: control.high, value: (shown.value = control.value) });
    });
    const fresh = Object.assign(make("template"), { innerHTML: scene.html }).content.children;
    [drawn, graphs, rest].forEach((pane, i) => update(pane, [...fresh[i].childNodes]));
    [status.textContent, code.textContent, code.hidden, copied.textContent] = [scene.error, scene.code, !scene.code, ""];
    root.dataset.serial = scene.serial;
    if (copying && scene.code) copyCode();
    waiting = false;
    next();
    requestAnimationFrame(() => setTimeout(drawCharts)); // after the boards are on the screen
  }

  root.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const slider = controls.querySelector("[name=move], [name=step]");
    if (!by || event.target.matches("input, select")) return;
    event.preventDefault();
    slider.value = Number(slider.value) + by;
    slider.dispatchEvent(new Event("input"));
  });
  root.addEventListener("click", ({ target }) => {
    const [cell, panel] = [target.closest("[data-index]"), target.closest("[data-panel]")];
    if (!cell || !panel) return;
    root.focus({ preventScroll: true });
    send({ click: [panel.dataset.panel, Number(cell.dataset.index)] });
  });
  // The code is written when it is asked for, as the notebook's variables may have changed.
  copy.addEventListener("click", () => {
    copying = true;
    send({ wants: "code" });
  });
  async function copyCode() {
    copying = false;
    try {
      await navigator.clipboard.writeText(scene.code);
      copied.textContent = "Copied.";
    } catch {
      getSelection().selectAllChildren(code); // a page served without https has no clipboard
      copied.textContent = "Selected below: copy it from there.";
    }
  }
  model.on("comm_live_update", () => {
    root.classList.add("dead");
    status.textContent = "The kernel behind this view has stopped. Run its cell again.";
    clearTimeout(alarm);
    alarm = true;
  });
  model.on("change:_scene", draw);
  draw();
  const resized = new ResizeObserver(() => requestAnimationFrame(drawCharts));
  resized.observe(controls);
  return () => {
    resized.disconnect();
    model.off("change:_scene", draw);
  };
}

export default { render };
