// The report's style sheet and script. Neither holds anything of the run.

export const STYLE = `
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --text: #1b2029; --muted: #5d6675; --rule: #e1e4ea;
  --first: #2563c9; --second: #d2600a; --good: #17803d; --even: #eceef1; --low: #2563c9; --high: #c2310c }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151a; --card: #1b1f27; --text: #e6e9ef; --muted: #9aa3b2; --rule: #303642;
    --first: #6ea8fe; --second: #ffa24d; --good: #56d184; --even: #2b303a; --low: #5c9dff; --high: #ff7847 }
}
* { box-sizing: border-box }
body { max-width: 1240px; margin: 0 auto; padding: 24px clamp(10px, 3vw, 24px); background: var(--page);
  color: var(--text); font: 14px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1, h2, p, dl, dd, figure { margin: 0 }
h1 { font-size: 22px } h2 { font-size: 15px; color: var(--text) }
h1, header p, dd { overflow-wrap: anywhere }
header { display: grid; gap: 6px } header div { display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: center }
header p, dt, small, figure { color: var(--muted) }
.running { --colour: var(--first) } .finished { --colour: var(--good) } .stopped, .silent { --colour: var(--second) }
.failed { --colour: var(--high) }
#state { padding: 1px 10px; border: 1px solid; border-radius: 12px; color: var(--colour); font-weight: 600 }
.bar { height: 6px; margin-top: 6px; border-radius: 3px; background: var(--rule); overflow: hidden }
.bar i { height: 100%; background: var(--colour) }
.tiles, main { display: grid; gap: 12px; margin: 12px 0 }
.tiles { grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)) }
.tiles dd { font-size: 20px; font-weight: 600 } small { display: block; font-size: 12px; font-weight: 400 }
.tiles div, figure, section { padding: 12px 16px; border: 1px solid var(--rule); border-radius: 8px;
  background: var(--card) }
main { display: flex; flex-wrap: wrap }
figure { flex: 1 1 340px; min-width: 0; font-size: 12px; --height: 170px } .wide { flex-basis: 100%; --height: 260px }
figcaption { display: flex; flex-wrap: wrap; gap: 2px 8px; align-items: baseline }
.keys, .scale { margin-left: auto; white-space: nowrap }
.first { --colour: var(--first) } .second { --colour: var(--second) }
.key::before { content: ""; display: inline-block; width: 14px; height: 3px; margin: 0 5px 3px 10px;
  background: var(--colour) }
.plot { position: relative; height: var(--height); margin: 16px 10px 40px 40px; touch-action: pan-y }
.plot span { position: absolute; white-space: nowrap }
.y { right: calc(100% + 8px); transform: translateY(50%) } .x { top: calc(100% + 5px); transform: translateX(-50%) }
.x-name { top: calc(100% + 21px); left: 50%; transform: translateX(-50%) }
@media (max-width: 480px) { .x:nth-last-of-type(odd) { display: none } }
svg { display: block; width: 100%; height: 100%; overflow: visible }
path { fill: none; stroke: var(--colour); stroke-linejoin: round; vector-effect: non-scaling-stroke }
.grid { stroke: var(--rule) } .line { stroke-width: 1.75 } .raw { opacity: .3 }
.range { fill: var(--colour); opacity: .25 } .dots { stroke-width: 6; stroke-linecap: round }
.cells { vector-effect: none; shape-rendering: crispEdges }
.scale i { display: inline-block; width: 14px; height: 10px; margin: 0 4px; background: var(--colour) }
.level-0 { --colour: var(--low) } .level-3 { --colour: var(--even) } .level-6 { --colour: var(--high) }
.level-1 { --colour: color-mix(in srgb, var(--low) 60%, var(--even)) }
.level-2 { --colour: color-mix(in srgb, var(--low) 25%, var(--even)) }
.level-4 { --colour: color-mix(in srgb, var(--high) 25%, var(--even)) }
.level-5 { --colour: color-mix(in srgb, var(--high) 60%, var(--even)) }
#cursor { position: absolute; top: 0; bottom: 0; border-left: 1px solid var(--muted); pointer-events: none }
#tip { position: fixed; padding: 5px 9px; border-radius: 5px; background: var(--text); color: var(--card);
  font-size: 12px; white-space: pre; pointer-events: none }
section dl { margin-top: 8px; columns: 320px; column-gap: 32px; font: 12.5px/1.5 ui-monospace, monospace }
section dl div { display: flex; justify-content: space-between; gap: 16px; padding: 3px 0; break-inside: avoid;
  border-top: 1px solid var(--rule) }
section dt { white-space: nowrap } section dd { text-align: right; white-space: pre-wrap }
.texts { margin-bottom: 12px }
article { display: grid; grid-template-columns: repeat(auto-fit, minmax(220px, 1fr)); gap: 8px 20px; margin-top: 10px;
  padding-top: 10px; border-top: 1px solid var(--rule) }
h3 { margin: 0; font-size: 12px; overflow-wrap: anywhere } h3 small { display: inline; margin-left: 8px }
pre { margin: 4px 0 0; max-height: 16em; overflow-y: auto; font: 12.5px/1.5 ui-monospace, monospace;
  white-space: pre-wrap; overflow-wrap: anywhere }
`;

export const REFRESH_SECONDS = 5;

export const SCRIPT = `
const [tip, cursor, state, time] = ['#tip', '#cursor', '#state', 'time'].map((name) => document.querySelector(name));
const written = new Date(time.dateTime);
time.textContent = written.toLocaleString();
let pointedAt = 0;

function readLines(plot, x) {
  const readings = [...plot.parentNode.querySelectorAll('.key')].map((key) => {
    const rows = key.dataset.readings.split(';').map((row) => row.split('|'));
    const [place, steps, value] = rows.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
    return { place, text: key.textContent + ', step ' + steps + ': ' + value };
  });
  cursor.style.left = 100 * readings[0]?.place + '%';
  cursor.hidden = false;
  plot.append(cursor);
  return readings.map(({ text }) => text).join('\\n');
}

function readCell(cells, x, y) {
  const layers = cells.split(';');
  const layer = Math.floor(y * layers.length);
  const loads = layers[layer].split(',');
  const expert = Math.floor(x * loads.length);
  return 'layer ' + layer + ', expert ' + expert + ': ' + loads[expert] / 100 + ' × an even share';
}

addEventListener('pointermove', ({ target, clientX, clientY }) => {
  const plot = target.closest?.('.plot');
  tip.hidden = cursor.hidden = true;
  if (!plot) return;
  pointedAt = Date.now();
  const { left, top, width, height } = plot.getBoundingClientRect();
  const [x, y] = [(clientX - left) / width, (clientY - top) / height].map((at) => Math.min(0.9999, Math.max(0, at)));
  const { cells } = plot.querySelector('svg').dataset;
  tip.textContent = cells ? readCell(cells, x, y) : readLines(plot, x);
  tip.hidden = !tip.textContent;
  tip.style.left = Math.max(0, Math.min(clientX + 12, document.documentElement.clientWidth - tip.offsetWidth)) + 'px';
  tip.style.top = clientY - tip.offsetHeight - 10 + 'px';
});

if (state.dataset.patience) {
  const silence = (Date.now() - written) / 1000;
  if (silence > Number(state.dataset.patience)) {
    state.textContent = 'No news for ' + Math.round(silence / 60) + ' min: the run may have been killed';
    state.className = 'silent';
  }
  const isInUse = () => Date.now() - pointedAt < 3000 || !getSelection().isCollapsed;
  setInterval(() => isInUse() || location.reload(), ${1000 * REFRESH_SECONDS});
}
`;
