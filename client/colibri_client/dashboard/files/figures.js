// The live figures, and the Dashboard's cards.

import { chart } from "./chart.js";
import { byId, count, el, fact, fill, keyed, meter, percent, rounded, segments, share, size } from "./dom.js";

const SPLIT = { "disk wait": "var(--disk)", experts: "var(--ram)", attention: "var(--attention)", "the rest": "var(--rest)" };
const WINDOW_MS = 2000; // over which a counter becomes a rate
const [SHOWN_ANSWERS, FEWEST_LIVE_TOKENS] = [3, 10];

let samples = [];

const nothing = (text) => el("small", {}, text);
const problem = (text) => text && el("div", { className: "problem" }, text);
const modelIn = (status, name) => status.models.find((model) => model.name === name);

function figure(id, value, unit, note) {
  fill(byId(id), value ?? "–", value && el("small", {}, unit));
  if (note !== undefined) byId(`${id}-note`).textContent = note;
}

const tokensIn = (number) => `${count(number)} token${number === 1 ? "" : "s"}`;
const wholePercent = (fraction) => `${Math.floor(100 * fraction)}%`;
const isReading = (answer) => Boolean(answer?.is_running) && answer.prompt_done < answer.prompt_tokens;

/** While it runs, its speed is that of the last moments, unless it is too slow to have any in them. */
function speedOf(answer, now) {
  const { at, answers } = samples[0] ?? {};
  const before = answers?.find(({ number }) => number === answer?.number)?.sampled_tokens;
  const isLive = answer?.is_running && before > 0 && (answer.tokens_per_second * WINDOW_MS) / 1000 >= FEWEST_LIVE_TOKENS;
  return isLive && now > at ? (1000 * (answer.sampled_tokens - before)) / (now - at) : answer?.tokens_per_second;
}

function showAnswer(answer, now) {
  const [speed, first, total] = [speedOf(answer, now), answer?.first_token_seconds, answer?.prompt_tokens];
  figure("speed", speed == null ? null : rounded(speed), "tokens/s", answer ? `${tokensIn(answer.sampled_tokens)}${answer.is_running ? " so far" : ""}` : "no answer yet");
  figure("first-token", first && rounded(first), "s", answer ? `${tokensIn(answer.cached_tokens)} cached` : "");
  const done = isReading(answer) ? wholePercent(answer.prompt_share) : total && count(answer.prompt_done);
  figure("prefill", done, total && `of ${count(total)}`);
  fill(byId("prefill-bar"), total ? share(answer.prompt_share, 1, "var(--accent)") : []);
}

function showHits(model, earlier, progress) {
  const [hits, misses] = [model?.hits ?? 0, model?.misses ?? 0];
  const [newHits, newMisses] = [hits - (earlier?.hits ?? hits), misses - (earlier?.misses ?? misses)];
  const overall = hits + misses ? percent(hits / (hits + misses)) : undefined;
  if (newHits + newMisses > 0) figure("hit-rate", percent(newHits / (newHits + newMisses)), "now", `${overall} in all`);
  else if (overall) figure("hit-rate", overall, "in all", `${count(misses)} misses`);
  else figure("hit-rate", undefined, "", model?.experts.total === 0 ? "no experts" : progress ? "in its first pass" : "nothing routed yet");
}

function showTiers(model, hasVram) {
  const { total = 0, vram = 0, ram = 0 } = model?.experts ?? {};
  const tiers = [[vram, "var(--vram)", "VRAM"], [ram, "var(--ram)", "RAM"], [total - vram - ram, "var(--disk)", "Disk only"]];
  const facts = model && el("span", {}, `${model.family}, ${model.quant}, ${size(model.size_bytes)}`);
  fill(byId("tiers"), segments(tiers));
  fill(byId("tiers-legend"), tiers.slice(hasVram ? 0 : 1).map(([amount, colour, name]) => keyed(colour, `${name} ${count(amount)}`)), facts);
}

function answerRow({ number, model, prompt_tokens, sampled_tokens, split }) {
  const parts = Object.entries(SPLIT).map(([name, colour]) => [split[name], colour, `${name} ${rounded(split[name])} s`]);
  const seconds = parts.reduce((sum, [amount]) => sum + amount, 0);
  const bar = el("div", { className: "bar", role: "img", ariaLabel: parts.map((part) => part[2]).join(", ") }, segments(parts));
  const title = `${number}. ${model}: ${tokensIn(prompt_tokens)} in, ${count(sampled_tokens)} out`;
  return el("div", { className: "timing" }, fact(title, `${rounded(seconds)} s`), bar);
}

function showAnswers(answers) {
  const latest = ([name, colour]) => keyed(colour, `${name} ${rounded(answers[0].split[name])} s`);
  fill(byId("answers"), answers.length ? answers.slice(0, SHOWN_ANSWERS).map(answerRow) : nothing("Answers from this server will appear here."));
  fill(byId("answers-legend"), answers.length ? [el("span", {}, "Latest:"), ...Object.entries(SPLIT).map(latest)] : []);
}

function showMemory({ vram, ram, kv }) {
  const tier = (name, { used_bytes, budget_bytes }, colour) =>
    budget_bytes ? [fact(name, `${size(used_bytes)} of ${size(budget_bytes)}`), meter(used_bytes, budget_bytes, colour)] : [];
  const state = fact("KV state", `${size(kv.ram_bytes)}, and ${size(kv.disk_bytes)} saved`);
  const problems = [vram.problem && `No VRAM: ${vram.problem}`, kv.problem].map(problem);
  fill(byId("memory"), tier("VRAM", vram, "var(--vram)"), tier("RAM", ram, "var(--ram)"), state, problems);
}

function showDrives(drives, earlier, seconds) {
  const total = (some, path) => some.reduce((sum, drive) => sum + (drive.path === path) * drive.bytes_read, 0);
  const rows = [...new Map(drives.map((drive) => [drive.path, drive])).values()].flatMap(({ path, bytes_per_second, problem: fault }) => {
    const rate = seconds ? Math.max(0, total(drives, path) - total(earlier, path)) / seconds : 0;
    const pace = bytes_per_second ? `, at ${size(bytes_per_second)}/s when busy` : "";
    const bar = meter(rate, Math.max(rate, bytes_per_second, 1), "var(--disk)");
    return el("div", { className: "drive" }, fact(path, `${size(rate)}/s`), bar, nothing(`${size(total(drives, path))} read${pace}`), problem(fault));
  });
  fill(byId("drives"), rows.length ? rows : nothing("No model is loaded."));
}

function showClients(clients) {
  const doing = ({ pid, prefill, uses_vram }) =>
    `pid ${pid}${uses_vram ? ", GPU" : ""}${prefill ? `, prompt ${count(prefill.done_tokens)} of ${count(prefill.total_tokens)}` : ""}`;
  fill(byId("clients"), clients.length ? clients.map((client) => fact(client.model, doing(client))) : nothing("None is attached."));
}

function showHardware({ cpu, threads, kernels, memory_bytes }, gpus) {
  const compute = fact("Kernels", `${kernels}, ${threads} thread${threads > 1 ? "s" : ""}`);
  fill(byId("hardware"), fact("CPU", cpu), compute, fact("Memory", size(memory_bytes)), gpus.map((gpu) => fact("GPU", gpu)));
}

/** How far a prompt of the chosen model has come, if one is being computed: by this server, or by another client. */
export function progressOf({ status, model, answers }) {
  const ours = answers.find((answer) => answer.model === model && isReading(answer));
  const theirs = status?.clients.find((client) => client.model === model && client.prefill)?.prefill;
  if (!ours && !theirs) return undefined;
  const [part, total] = ours ? [ours.prompt_share, ours.prompt_tokens] : [theirs.done_tokens / theirs.total_tokens, theirs.total_tokens];
  return { share: part, text: `Reading the prompt: ${wholePercent(part)} of ${tokensIn(total)}`, isOurs: Boolean(ours) };
}

export function showFigures({ status, model, answers, last_minute, hardware }, progress) {
  const now = performance.now();
  showAnswer(answers.find((answer) => answer.model === (model ?? byId("model").value)), now);
  showAnswers(answers);
  chart(last_minute);
  showHardware(hardware, status?.vram.gpus ?? []);
  if (!status) return;
  samples = [...samples.filter((each) => each.status.pid === status.pid && now - each.at < WINDOW_MS), { at: now, status, answers }];
  const [earlier] = samples;
  const seconds = (now - earlier.at) / 1000;
  showHits(modelIn(status, model), modelIn(earlier.status, model), progress);
  showTiers(modelIn(status, model), status.vram.budget_bytes > 0);
  showMemory(status);
  showDrives(status.drives, earlier.status.drives, seconds);
  showClients(status.clients);
}
