#pragma once

#include <string_view>

#include "report/report.hpp"

// What the HTML page embeds: two figures as inline SVG, the style sheet that colours them, and the table's script.
namespace rankwise::report {

/// Each tensor's error against its noise and its limit, in order of execution. The report must have tensors.
std::string render_chart(const Report& report);

/// Where the error lies, with each shard's border and ranks. Empty when the map has no cells.
std::string render_heat_map(const ErrorMap& map);

inline constexpr std::string_view kPageStyle = R"css(
:root { --ink: #1c2128; --soft: #59636e; --rule: #d8dde3; --bad: #c62828; --good: #1a7f37; --point: #1f5fa8;
  --limit: #b7791f; --mono: ui-monospace, "DejaVu Sans Mono", Menlo, Consolas, monospace; }
body { margin: 0 auto; padding: 28px 24px 48px; max-width: 1040px; background: #fff; color: var(--ink);
  font: 15px/1.5 system-ui, "Segoe UI", Helvetica, Arial, sans-serif; }
h1 { margin: 0 0 16px; font-size: 20px; font-weight: 500; overflow-wrap: anywhere; }
h2 { margin: 32px 0 10px; font-size: 17px; overflow-wrap: anywhere; }
h3 { margin: 0 0 4px; font-size: 15px; overflow-wrap: anywhere; }
#verdict { margin-right: 8px; padding: 3px 10px; border-radius: 5px; color: #fff; font-weight: 700;
  background: var(--good); }
#verdict.mismatch, #verdict.failed { background: var(--bad); }
#verdict.inconclusive { background: #9a6700; }
.finding { margin: 0 0 12px; padding: 8px 14px; border-left: 3px solid var(--bad); background: #fdf6f5; }
dl { display: grid; grid-template-columns: minmax(80px, max-content) minmax(0, 1fr); gap: 2px 14px; margin: 0; }
#context { padding-left: 17px; }
dt, .caption, .legend, summary { color: var(--soft); }
dd { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; }
dd.lines, code { font: 13px/22px var(--mono); }
summary { margin-bottom: 12px; cursor: pointer; }
.caption, .legend { margin: 6px 0 0; font-size: 13px; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; }
.legend i { display: inline-block; width: 12px; height: 12px; margin-right: 6px; vertical-align: middle;
  background: var(--paint); }
.legend .dot { width: 8px; height: 8px; border-radius: 50%; }
.legend .bar { height: 2px; }
svg { display: block; width: 100%; }
svg text { font-size: 12px; fill: var(--soft); }
.right { --paint: var(--point); } .wrong { --paint: var(--bad); } .limit { --paint: var(--limit); }
.noise { --paint: #d5dde6; } .init { --paint: #d4d0c8; } .input { --paint: #f3e3a4; }
.forward { --paint: #bcd9f5; } .backward { --paint: #d9c8f0; } .update { --paint: #bfe5c8; }
.loss { --paint: #f5c6d6; } .state { --paint: #f7d2ae; } .save { --paint: #b5e3e3; }
#chart rect, #chart circle, #chart .noise { fill: var(--paint); }
#chart .plot { fill: #fafbfc; }
#chart .grid { stroke: #e6e9ed; }
#chart .step { stroke: #9aa4af; }
#chart .noise { shape-rendering: crispEdges; }
#chart .limit { stroke: var(--limit); stroke-width: 1.5; }
#chart #first-wrong { fill: none; stroke: var(--ink); stroke-width: 1.5; }
svg .phase, svg .rank, svg .callout { fill: var(--ink); pointer-events: none; }
svg .callout { font-weight: 600; paint-order: stroke; stroke: #fff; stroke-width: 3px; }
.frame { fill: none; } .frame, .key { stroke: #9aa4af; }
.shard { fill: none; stroke: var(--ink); stroke-width: 2; }
.tag { fill: #fff; fill-opacity: .9; }
.scroll { max-height: 560px; overflow: auto; border: 1px solid var(--rule); border-radius: 5px; }
table { width: 100%; min-width: 860px; table-layout: fixed; border-spacing: 0; font-size: 13px;
  font-variant-numeric: tabular-nums; }
th, td { padding: 3px 10px; border-bottom: 1px solid #eceff2; text-align: left; overflow-wrap: anywhere; }
th { position: sticky; top: 0; padding-block: 6px; background: #f1f3f5; cursor: pointer; white-space: nowrap; }
th button { all: unset; } th button:focus-visible { outline: 2px solid var(--point); }
th[aria-sort=ascending]::after { content: " \2191"; } th[aria-sort=descending]::after { content: " \2193"; }
td:nth-child(4) { font-family: var(--mono); font-size: 12px; }
tr > :nth-child(-n+2), tr > :nth-child(n+6):nth-child(-n+8) { text-align: right; }
tr.wrong { background: #fdf1f0; } tr.wrong td:last-child { color: var(--bad); font-weight: 600; }
)css";

// Each sort starts from the original order of the rows, so that ties stay in order of execution.
inline constexpr std::string_view kPageScript = R"js(
const table = document.getElementById("tensors");
const body = table.tBodies[0];
const rows = Array.from(body.rows);
const headers = Array.from(table.tHead.rows[0].cells);
let shown = rows.filter(row => !row.hidden).length;
const words = new Intl.Collator("en", {numeric: true});
headers.forEach((header, column) => header.addEventListener("click", () => {
  const current = header.getAttribute("aria-sort");
  const descending = current ? current === "ascending" : header.dataset.sort === "largest";
  const text = header.dataset.sort === "text";
  const compare = text ? words.compare : (a, b) => (a > b) - (a < b);
  const keyed = rows.map(row => {
    const cell = row.cells[column];
    return [text ? cell.textContent : Number(cell.dataset.key ?? cell.textContent), row];
  });
  keyed.sort((a, b) => descending ? compare(b[0], a[0]) : compare(a[0], b[0]));
  body.replaceChildren();
  const sorted = document.createDocumentFragment();
  keyed.forEach(([, row], index) => {
    row.hidden = index >= shown;
    sorted.append(row);
  });
  body.append(sorted);
  headers.forEach(other => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  table.parentElement.scrollTop = 0;
}));
document.getElementById("show-all")?.addEventListener("click", event => {
  shown = rows.length;
  rows.forEach(row => { row.hidden = false; });
  event.target.parentElement.remove();
});
)js";

}  // namespace rankwise::report
