// Draws the scene that Python sends, and reports clicks and settings. A user's text is never read as HTML.

const SVG = "http://www.w3.org/2000/svg";
const SHAPES = new Set(["svg", "g", "rect", "circle", "path", "text", "title"]);
const KEY = { probs: "predicted (area)", legal: "legal", elsewhere: "legal in another variant", wrong: "probe wrong", edited: "edited", shade: "attention, or a raised logit" };

function make(tag, attributes = {}, ...children) {
  const element = SHAPES.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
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

const percent = (share) => `${(100 * share).toFixed(1)}%`;

// One square's marks, in a box of side 1 around the origin.
function marks(board, i, top) {
  const found = [];
  const disc = board.discs[i];
  if (board.shade?.[i] > 0) {
    found.push(make("rect", { class: "shade", x: -0.5, y: -0.5, width: 1, height: 1, opacity: board.shade[i] / top }));
  }
  if (disc) found.push(make("circle", { class: disc === 1 ? "black" : "white", r: board.shade ? 0.24 : 0.39 }));
  if (board.probs?.[i] >= 0.001) {
    found.push(make("circle", { class: "probs", r: 0.3 * Math.sqrt(board.probs[i] / top) }));
  }
  if (board.legal?.[i]) found.push(make("circle", { class: "legal", r: 0.38 }));
  if (board.elsewhere?.[i]) found.push(make("path", { class: "elsewhere", d: "M0-.43L.43 0L0 .43L-.43 0Z" }));
  if (board.wrong?.[i]) found.push(make("path", { class: "wrong", d: "M-.2-.2L.2.2M-.2.2L.2-.2" }));
  if (board.edited?.includes(i)) {
    found.push(make("rect", { class: "edited", x: -0.46, y: -0.46, width: 0.92, height: 0.92 }));
  }
  if (board.last === i) found.push(make("circle", { class: "last", r: 0.07 }));
  return found;
}

function drawBoard(board) {
  const size = Math.sqrt(board.discs.length);
  const values = board.probs ?? board.shade;
  const top = Math.max(0.05, ...(values ?? []));
  const picture = make("svg", { viewBox: `-1.1 -1.1 ${size + 0.65} ${size + 0.65}` });
  for (let i = 0; i < size; i++) {
    picture.append(make("text", { x: i, y: -0.7 }, "abcdefgh"[i]), make("text", { x: -0.8, y: i + 0.12 }, i + 1));
  }
  board.discs.forEach((_, i) => {
    const [column, row] = [i % size, Math.floor(i / size)];
    const name = "abcdefgh"[column] + (row + 1);
    const face = make("rect", { class: "face", x: -0.5, y: -0.5, width: 1, height: 1 });
    const tip = make("title", {}, values ? `${name}: ${percent(values[i])}` : name);
    const place = { transform: `translate(${column} ${row})`, "data-index": i, "data-square": name };
    picture.append(make("g", place, tip, face, ...marks(board, i, top)));
  });
  const pass = size * size;
  const hint = board.legal?.[pass]
    ? make("button", { "data-index": pass }, board.probs ? `pass: ${percent(board.probs[pass])}` : "pass")
    : make("small", {}, board.hint);
  return make("figure", { "data-panel": board.name }, make("figcaption", {}, board.title), picture, hint);
}

function drawKey(boards) {
  const used = Object.keys(KEY).filter((key) => boards.some((b) => (key === "edited" ? b.edited?.length : b[key]?.some(Boolean))));
  const entries = used.map((key) => {
    const sample = { discs: [0], [key]: key === "edited" ? [0] : [1] };
    return make("span", {}, make("svg", { viewBox: "-.5 -.5 1 1" }, ...marks(sample, 0, 1)), KEY[key]);
  });
  return make("div", { class: "key" }, ...entries);
}

const keyEntry = (mark, name, colour) => make("span", {}, make("b", { style: `color: ${colour}` }, `${mark} `), name);

function drawTokens(panel) {
  const top = Math.max(0.05, ...panel.shade);
  const chips = panel.names.map((name, i) => {
    const share = panel.shade[i] ?? 0;
    const state = i < panel.now - 1 ? "past" : i === panel.now - 1 ? "now" : "future";
    const look = { class: `${state} ${share > 0.6 * top ? "dark" : ""}`, style: `--share: ${(100 * share) / top}%` };
    return make("button", { ...look, "data-index": i, title: `${i + 1}: ${percent(share)}` }, name);
  });
  return make("div", { class: "tokens", "data-panel": "tokens" }, make("small", {}, panel.title), ...chips);
}

// Python writes this from cards and amounts alone.
function drawTable(panel) {
  return Object.assign(make("div"), { innerHTML: panel.html });
}

function drawButtons(panel) {
  const each = panel.labels.map((label, i) => make("button", { "data-index": i, ...(panel.enabled[i] ? {} : { disabled: "" }) }, label));
  return make("div", { class: "buttons", "data-panel": "buttons" }, ...each);
}

function drawCircuit(panel) {
  const edges = panel.edges.map((edge, i) => {
    const d = `M${edge.points.join("L")}`;
    const look = { class: `edge ${edge.off ? "off" : ""} ${edge.negative ? "negative" : ""}`, stroke: edge.colour, "stroke-width": edge.width };
    const tip = make("title", {}, edge.tip + (edge.off ? " (off)" : ""));
    return make("g", { "data-index": i, "data-edge": edge.name }, tip, make("path", { d, class: "reach" }), make("path", { d, ...look }));
  });
  const nodes = panel.nodes.map((node, i) => {
    const box = make("rect", { x: -27, y: -11, width: 54, height: 22, rx: 4, class: node.chosen ? "chosen" : "" });
    return make("g", { "data-index": i, "data-node": node.name, transform: `translate(${node.at})` }, box, make("text", { y: 4.5 }, node.name));
  });
  const key = [...panel.key, ["switched off", "var(--wrong)"]].map((entry) => keyEntry("━", ...entry));
  const picture = make("svg", { viewBox: `0 0 ${panel.size.join(" ")}` }, make("g", { "data-panel": "edges" }, ...edges.reverse()), make("g", { "data-panel": "nodes" }, ...nodes));
  return make("figure", { class: "circuit" }, make("figcaption", {}, panel.title), make("small", {}, panel.hint), make("div", { class: "key" }, ...key), picture);
}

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
  const [controls, drawn, charts, rest] = ["controls", "drawn", "charts", "rest"].map((name) => make("div", { class: name }));
  const [status, copied, code] = [make("div", { class: "status", role: "status" }), make("span"), make("pre", { hidden: "" })];
  const copy = make("button", { class: "copy" }, "Copy as code");
  const keys = { tabindex: 0, "data-lm-suppress-shortcuts": "true" }; // or the notebook takes the arrow keys
  const root = make("div", { class: "mwi-explorer", style, ...keys }, controls, drawn, status, charts, rest, make("div", {}, copy, " ", copied), code);
  const asked = new Set();
  el.append(root);

  // One request at a time. Of a slider's values that pile up meanwhile, only the last is sent.
  const queue = [];
  let waiting = false;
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
      figure.children[2].replaceChildren(...(panel.data.length > 1 ? panel.data : []).map((series) => keyEntry("■", series.name, series.marker.color)));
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
    const of = (kind) => scene.panels.filter((panel) => panel.kind === kind);
    update(drawn, [
      ...(of("board").length ? [make("div", { class: "boards" }, ...of("board").map(drawBoard)), drawKey(of("board"))] : []),
      ...of("table").map(drawTable),
      ...of("buttons").map(drawButtons),
      ...of("text").map((panel) => make("p", {}, panel.text)),
    ]);
    update(rest, [...of("circuit").map(drawCircuit), ...of("tokens").map(drawTokens)]);
    [status.textContent, code.textContent, root.dataset.serial] = [scene.error, scene.code, scene.serial];
    copied.textContent = "";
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
  copy.addEventListener("click", async () => {
    code.hidden = false;
    try {
      await navigator.clipboard.writeText(scene.code);
      copied.textContent = "Copied.";
    } catch {
      getSelection().selectAllChildren(code); // a page served without https has no clipboard
      copied.textContent = "Selected below: copy it from there.";
    }
  });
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
