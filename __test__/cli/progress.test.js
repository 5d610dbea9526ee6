import ava from 'ava';
import { Progress } from '../../dist/cli/progress.js';

const test = ava.serial;

/** A terminal that wraps its lines anew when it is resized, and a display on it whose clock the test moves. */
function watch(t, fields = {}) {
  const { TERM } = process.env;
  let time = 0;
  performance.now = () => time;
  process.env.TERM = fields.term ?? 'xterm';
  t.teardown(() => {
    delete performance.now;
    process.env.TERM = TERM ?? '';
  });
  const output = { isTTY: true, columns: 80, written: '', ...fields, write: (text) => (output.written += text) };
  const progress = new Progress(output);
  let [rows, row] = [[], 0];
  let played = 0;
  const screen = () => {
    rows = rows.slice(0, row).flatMap((line) => line.match(new RegExp(`.{1,${output.columns}}`, 'g')) ?? '');
    row = rows.length;
    for (const piece of output.written.slice(played).split('\x1b')) {
      const [, count, command, text] = /^(?:\[(\d*)([ABGKm]))?(.*)$/s.exec(piece);
      if (command === 'A') row -= Number(count || 1);
      if (command === 'B') row += Number(count || 1);
      if (command === 'K' && count === '2') rows[row] = '';
      for (const character of text.replaceAll('\r', '')) {
        if (character === '\n') row++;
        else rows[row] = (rows[row] ?? '') + character;
      }
    }
    played = output.written.length;
    return rows.slice(0, row);
  };
  const report = (event, after = 10_000) => {
    time += after;
    progress.report(event);
    return screen();
  };
  return { output, report, end: () => progress[Symbol.dispose]() ?? screen() };
}

const FIGURES = { loss: 1.5, lr: 1e-4, seconds: 2, tokensPerSecond: 99.6, peakMemory: 3 * 2 ** 29 };
const step = (step, more) => ({ type: 'step', steps: 40, metrics: { step, ...FIGURES, ...more } });
const evaluation = (step, more) => ({
  type: 'evaluation',
  metrics: { step, loss: 2, perplexity: 7.389, accuracy: 0.4, seconds: 10, ...more },
});

test('warnings and evaluations print above the display, which shows the latest figures', (t) => {
  const { report } = watch(t);
  report(evaluation(0, { loss: 3, best: true }));
  report(step(9));
  report({ type: 'warning', message: 'row \x1b[2J\x9b2J\x7f' });
  t.regex(report({ type: 'evaluating', done: 1, examples: 2 }).at(-1), /^evaluating +━{15}─{15} +50% +1\/2 examples$/);
  report(evaluation(10));
  t.deepEqual(report(step(20, { expertLoad: [[3, 1]] })), [
    'after step 0: held-out loss 3.0000  accuracy 40.0%  perplexity 7.389  best',
    'warning: row \\u001b[2J\\u{9b}2J\\u{7f}',
    'after step 10: held-out loss 2.0000  accuracy 40.0%  perplexity 7.389',
    // Twenty steps of two seconds, and two evaluations of ten.
    'step 20/40  ━━━━━━━━━━━━━━━───────────────   50%  1m00s left',
    'loss 1.5000  lr 1.0e-4  100 tokens/s  memory 1.50 GiB  expert imbalance 1.50',
    'held-out loss 2.0000  accuracy 40.0%  perplexity 7.389',
  ]);
});

test('the display fits each width, and leaves nothing behind when the terminal is resized', (t) => {
  const { output, report } = watch(t, { hasColors: () => true });
  report({ type: 'note', message: 'kept' });
  for (const columns of [200, 41, 80, 24, 7, 120]) {
    output.columns = columns;
    const [kept, ...display] = report(step(5));
    t.is(kept, 'kept');
    t.deepEqual(display.join('\n').match(/^(step|loss)/gm), ['step', 'loss'], `${columns} columns`);
    t.true(display.every((line) => line.length < columns));
  }
  t.true(output.written.includes('\x1b[32m'));
});

test('the lines that stay at the end fit the width too', (t) => {
  for (let columns = 20; columns < 80; columns++) {
    const { report, end } = watch(t, { columns });
    report(step(5));
    t.like(
      end().map((line) => [line.slice(0, 4), line.length < columns]),
      [
        ['step', true],
        ['loss', true],
      ],
      `${columns} columns`,
    );
  }
});

test('a stop leaves the latest step standing, and the end of a task is not drawn over', (t) => {
  const { output, report, end } = watch(t);
  report({ type: 'tokenizing', bytes: 1e6, totalBytes: 4e6 });
  report({ type: 'tokenizing', bytes: 4e6, totalBytes: 4e6 }, 0);
  report({ type: 'evaluating', done: 1, examples: 2 });
  t.deepEqual(report({ type: 'evaluating', done: 2, examples: 2 }, 0), ['tokenizing  100%  4.0/4.0 MB']);
  report(step(1));
  t.regex(report(step(2, { loss: null }), 1)[1], /^step {2}1\/40/);
  t.regex(end().join('\n'), /MB\nstep {2}2\/40 .* 5%\nloss none .*GiB$/);
  t.false(output.written.includes('\x1b[32m'));
});

for (const [name, fields] of Object.entries({ 'a log': { isTTY: false }, 'a dumb terminal': { term: 'dumb' } })) {
  test(`${name} gets plain lines, no more than one a second, and the last`, (t) => {
    const { output, report, end } = watch(t, { ...fields, hasColors: () => true });
    for (const number of [1, 2, 3, 4]) report(step(number), 600);
    report({ type: 'warning', message: 'odd' });
    end();
    const line = (step, left) =>
      `step ${step}/40  loss 1.5000  lr 1.0e-4  100 tokens/s  memory 1.50 GiB  ${left} left\n`;
    t.is(output.written, `${line(1, '1m18s')}${line(3, '1m14s')}warning: odd\n${line(4, '1m12s')}`);
  });
}

test('with many figures, rewards come first, and the held-out ones still have their line', (t) => {
  const { report } = watch(t);
  const figures = { cutShare: 0.25, equalShare: 0.5, kl: 0.001, length: 41.5, logprobGap: 0, rewardDeviation: 0.3 };
  Object.assign(figures, { toolCalls: 1.25, toolErrors: 0, reward: 0.75, 'reward/correct': 0.5, 'reward/form': 0.25 });
  report({ type: 'evaluation', metrics: { step: 0, loss: 0, seconds: 1, ...figures } });
  const lines = report(step(1, figures)).slice(-5);
  t.regex(lines[1], /^loss 1.5000 {2}reward 0.75 {2}reward\/correct 0.5 {2}reward\/form 0.25/);
  t.regex(lines[3], /memory 1.50 GiB$/);
  t.is(lines[4], 'held-out loss 0.0000  reward 0.75  reward/correct 0.5');
});
