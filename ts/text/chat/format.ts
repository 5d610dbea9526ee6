// Note: from a chat to examples
// The rule: each trained turn follows its generation prompt, and its targets hold all that the chat gives for it. No
// template is known by name, so everything is learned from what the template renders.
//
// Once for a template and its variables, probes/ renders a few fixed chats. They show under which names it takes roles
// and reasoning (Translator), and with which tokens it opens and ends turns (Framing). Then, for each chat:
//
// 1. The messages get those names, and the text of a framing token is escaped so that it stays text (Literals).
// 2. Every text, here called a part, is replaced by a numbered marker. That gives the chat's sketch (Sketch), in whose
//    rendering a lost part is simply a missing number.
// 3. For each trained turn the sketch is rendered up to its generation prompt, and through the turn. The difference is
//    the targets (Turns). If the whole rendering has every such prompt and turn, it is the one example. Otherwise each
//    turn is an example, and a part that is lost even there is refused (ChatLayout).
// 4. The chat itself is rendered, and must equal the sketch's rendering with the texts in place of the markers. That
//    carries the targets' bounds over (Substitution).
//
// Step 3 is the costly one, and chats with equal sketches share its result, a Plan. Where step 4 finds a difference, as
// when a template recases a text, step 3 is repeated on the chat itself.
import { option } from '../../native/index.js';
import { badInput } from '../../support/bad-input.js';
import { ChatLayout, type Targets, TooIrregular } from './layout/layout.js';
import { type Render, RenderableChat } from './layout/renderable.js';
import { anyOf, Sketch } from './layout/sketch.js';
import { type ChatExample, exampleOf, Substitution } from './layout/substitution.js';
import { noEnding, Turns } from './layout/turn.js';
import { Literals, withEscapes } from './literals.js';
import { Framing } from './probes/framing.js';
import { ASKING, Probe, QUESTION } from './probes/probe.js';
import { Samples } from './probes/samples.js';
import { type Note, Translator } from './probes/translator.js';
import { type Chat, type ChatTemplate, type ChatValues, Rejection, type TemplateArgs, valuesOf } from './template.js';
import type { Vocabulary } from './vocabulary.js';

/** Makes the example of one turn, or of the whole chat. It gives nothing where a chat departs from its sketch. */
type MakeExample = (turn?: number) => ChatExample | undefined;

/** What is known of one sketch. The substitutions are by turn, or under `undefined` for the whole chat. */
interface Plan {
  readonly layout: ChatLayout;
  readonly substitutions: Map<number | undefined, Substitution>;
}

/** In characters of sketches, counted once for each turn. */
const REMEMBERED = 1 << 21;
/** A split chat is given up after this many exchanges that start beyond the cut. A prompt may shrink at the next one. */
const EXCHANGES_BEYOND = 3;

/** A template with one set of variables, for chats with tools or for those without. */
export class ChatFormat {
  readonly framing: Framing;
  readonly probe: Probe;
  readonly translator: Translator;
  readonly samples: Samples;
  readonly #template: ChatTemplate;
  readonly #turns: Turns;
  readonly #literals: Literals;
  readonly #sought: RegExp;
  readonly #plans = new Map<string, Plan>();
  #remembered = 0;

  constructor(
    vocabulary: Vocabulary,
    template: ChatTemplate,
    templateArgs: TemplateArgs | undefined,
    hasTools: boolean,
  ) {
    this.#template = template;
    this.probe = new Probe(template, templateArgs, hasTools);
    this.translator = new Translator(this.probe);
    this.samples = new Samples(this.probe, this.translator, vocabulary);
    this.framing = new Framing(this.samples, template, vocabulary);
    this.#turns = new Turns(this.framing, this.translator, vocabulary);
    this.#literals = new Literals([...this.framing.frames, ...vocabulary.boundaries]);
    this.#sought = anyOf(['<think>', '</think>', ...template.soughtTexts]);
  }

  /** Whether the template rejects even the plainest chat. */
  get rejectsAll(): boolean {
    return this.probe.rejection !== undefined;
  }

  /** Refuses a template with which no chat can be trained. */
  check(isAll: boolean): void {
    const { rejection } = this.probe;
    // Any text is a valid template, even a template's name or a config that holds one.
    if (isAll && !rejection && !this.framing.writesAnswers && !this.probe.render([ASKING])?.includes(QUESTION)) {
      throw badInput(
        `the chat template writes none of the messages. Give ${option('chatTemplate')} a Jinja file that does`,
      );
    }
    if (!this.framing.ending && !this.#template.hasTags && !isAll) throw rejection ?? noEnding(this.framing);
  }

  /** The text of a chat, and then the generation prompt if it is wanted. `literals` may keep more tokens as text. */
  text(chat: Chat, isPrompt: boolean, literals?: Literals): string {
    const { values, render } = this.#prepared(chat, () => {}, literals);
    return render(values, values.messages.length, isPrompt).text;
  }

  examples(chat: Chat, targets: Targets, note: Note): ChatExample[] {
    const { values, render } = this.#prepared(chat, note);
    const sketch = new Sketch(values, this.#template, this.#sought);
    const plan = this.#planFor(sketch, targets);
    if (plan) {
      const examples = this.#collect(chat, targets, note, !plan.layout.whole, (turn) => {
        const substitution = plan.substitutions.get(turn) ?? new Substitution(plan.layout.of(turn));
        plan.substitutions.set(turn, substitution);
        return substitution.fill(sketch.texts, ({ count, isPrompt }) => render(values, count, isPrompt).text);
      });
      if (examples) return examples;
    }
    const layout = new ChatLayout(new RenderableChat(render, sketch, values), this.#turns, this.framing, targets);
    // A short text may be found by chance in the chat itself, so the sketch still says what is lost.
    const isSplit = !layout.whole || (plan !== undefined && !plan.layout.whole);
    return this.#collect(chat, targets, note, isSplit, (turn) => {
      plan?.layout.of(turn);
      return exampleOf(layout.of(turn));
    }) as ChatExample[];
  }

  #prepared(chat: Chat, note: Note, literals = this.#literals): { values: ChatValues; render: Render } {
    const given = valuesOf({
      ...chat,
      messages: chat.messages.map((message) => this.translator.translate(message, note)),
    });
    const values = literals.escape(given, note);
    if (values === given) return { values, render: this.#render };
    return { values, render: (...args) => withEscapes(this.#render(...args)) };
  }

  readonly #render: Render = (chat, count, isPrompt) => this.#template.renderValues(chat, count, isPrompt);

  /** Gives nothing where only the chat itself can tell: a template that rejects the sketch may still take it. */
  #planFor(sketch: Sketch, { turns, isAll }: Targets): Plan | undefined {
    const key = `${isAll} ${turns} ${sketch.key}`;
    const known = this.#plans.get(key);
    if (known) return known;
    let layout: ChatLayout;
    try {
      layout = new ChatLayout(new RenderableChat(this.#render, sketch), this.#turns, this.framing, { turns, isAll });
    } catch (error) {
      if (error instanceof Rejection || error instanceof TooIrregular) return undefined;
      throw error;
    }
    const plan = { layout, substitutions: new Map() };
    const size = key.length * (layout.whole ? 1 : turns.length);
    if (size > REMEMBERED / 8) return plan;
    if (this.#remembered + size > REMEMBERED) {
      this.#plans.clear();
      this.#remembered = 0;
    }
    this.#remembered += size;
    this.#plans.set(key, plan);
    return plan;
  }

  #collect(
    { messages }: Chat,
    { turns, isAll, isBeyond }: Targets,
    note: Note,
    isSplit: boolean,
    make: MakeExample,
  ): ChatExample[] | undefined {
    const { ending } = this.framing;
    if (ending && 'afterText' in ending && turns.at(-1) === messages.length - 1)
      note('closed', "ends with the next role's token, at which the model stops");
    if (!isSplit) {
      const example = make();
      return example && [example];
    }
    const examples: ChatExample[] = [];
    let [beyond, resumeAt] = [0, 0];
    for (const [at, turn] of turns.entries()) {
      if (turn < resumeAt) continue;
      const example = make(turn);
      if (!example) return undefined;
      const isCut = at > 1 && isBeyond?.(example.text.slice(0, example.spans.at(-1)?.start));
      // The first one stays, so that the row is counted among those that were cut.
      if (!isCut || beyond === 0) examples.push(example);
      if (!isCut) continue;
      if (++beyond === EXCHANGES_BEYOND) break;
      for (resumeAt = turn; resumeAt < messages.length && messages[resumeAt]?.role !== 'user'; ) resumeAt++;
    }
    if (isAll && beyond === 0 && turns.at(-1) !== messages.length - 1) {
      const rest = make();
      if (!rest) return undefined;
      examples.push(rest);
    }
    const cause = 'the rendering of the whole chat loses a part of a turn or of its prompt';
    note(
      'split',
      `${turns.length > 1 ? 'became one example for each trained turn' : 'became its prompt followed by its turn'}, as ${cause}`,
    );
    if (examples.length < turns.length)
      note('split', 'has no examples for the turns that start beyond the length limit');
    return examples;
  }
}
